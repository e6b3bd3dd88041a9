#include "jobs/export/writers.h"

#include "base/error.h"
#include "base/json.h"
#include "checkpoints/bitsandbytes.h"
#include "checkpoints/module_weights.h"
#include "formats/checkpoint.h"
#include "formats/safetensors.h"
#include "models/language/config_reader.h"
#include "models/language/files/meta_checkpoint.h"
#include "text/files/text_config.h"
#include "text/files/tokenizer_files.h"

namespace temper {
namespace {

DType unquantized(DType type) { return is_float(type) ? type : DType::kBF16; }

const char* torch_name(DType type) {
  if (type == DType::kF32) return "float32";
  return type == DType::kF16 ? "float16" : "bfloat16";
}

// As Transformers saves them. Its bitsandbytes quantises every torch.nn.Linear, and no other module.
DType stored_type(const Module& module, DType type) {
  return module.is_linear() && !module.is_parameter ? type : unquantized(type);
}

// Experts' weight, from the checkpoint's order of rows.
TensorMap expert_tensors(const Module& module, HostTensor weight) {
  weight.shape = module.shape();
  if (!module.stored_name.empty()) return {{module.stored_name + ".weight", weight}};
  if (module.storage == ExpertStorage::kAsInModel) return {{module.name, weight}};
  if (module.storage == ExpertStorage::kGptOss) {
    return {{module.name, weight.data != nullptr
                              ? transposed_matrices(weight)
                              : HostTensor{weight.type, {module.experts, module.in, module.out}}}};
  }
  TensorMap tensors;
  const std::vector<std::string> names = expert_weight_names(module);
  HostTensor one{weight.type, {module.all_rows() / std::ssize(names), module.in}, weight.data, weight.owner};
  for (const std::string& name : names) {
    tensors[name] = one;
    if (one.data != nullptr) one.data = static_cast<const char*>(one.data) + one.bytes();
  }
  return tensors;
}

// A module's tensors under their names. Without data, they give only their types and shapes.
TensorMap tensors_of(const Module& module, HostTensor weight, HostTensor bias) {
  const std::string name = module.stored_name.empty() ? module.weight_name() : module.stored_name + ".weight";
  weight.shape = module.shape();
  bias.shape = module.bias_shape();
  TensorMap tensors = module.experts > 0          ? expert_tensors(module, weight)
                      : is_quantized(weight.type) ? bitsandbytes_parts(name, weight, torch_name(weight.type))
                                                  : TensorMap{{name, weight}};
  if (module.has_bias) tensors[module.bias_name()] = bias;
  return tensors;
}

// The modules of one file, with the types and shapes of their tensors.
struct Shard {
  std::vector<Module> modules;
  OrderedTensors layout;
  int64_t bytes = 0;
};

// A module's tensors stay in one shard.
std::vector<Shard> plan_shards(const std::vector<Module>& modules, DType type, int64_t shard_bytes) {
  std::vector<Shard> shards;
  for (const Module& module : modules) {
    const TensorMap layout = tensors_of(module, {stored_type(module, type)}, {unquantized(type)});
    int64_t bytes = 0;
    for (const auto& [name, tensor] : layout) bytes += tensor.bytes();
    if (shards.empty() || shards.back().bytes + bytes > shard_bytes) shards.emplace_back();
    Shard& shard = shards.back();
    shard.modules.push_back(module);
    shard.layout.insert(shard.layout.end(), layout.begin(), layout.end());
    shard.bytes += bytes;
  }
  return shards;
}

TensorMap merged_tensors_of(MergedModel& model, const Module& module, DType type) {
  MergedTensor weight = model.weight(module);
  weight.rows = module.row_sources(false);
  weight.columns = module.column_sources(false);
  if (!module.has_bias) return tensors_of(module, weight.as(stored_type(module, type), model.threads()), {});
  MergedTensor bias = model.bias(module);
  if (!weight.rows.empty()) bias.base.shape = {bias.base.count(), 1};
  bias.rows = weight.rows;
  return tensors_of(module, weight.as(stored_type(module, type), model.threads()),
                    bias.as(unquantized(type), 1));
}

// Only one module is in memory at a time. `on_module` is called after each.
void write_shard(const Path& path, const Shard& shard, MergedModel& model, DType type,
                 const std::function<void()>& on_module) {
  AtomicFile file(path);
  file.write(safetensors_header(shard.layout));
  size_t written = 0;
  for (const Module& module : shard.modules) {
    for (const auto& [name, tensor] : merged_tensors_of(model, module, type)) {
      const auto& [planned_name, planned] = shard.layout.at(written++);
      TEMPER_ASSERT(name == planned_name && tensor.type == planned.type && tensor.shape == planned.shape);
      file.write(tensor.view());
    }
    on_module();
  }
  TEMPER_ASSERT(written == shard.layout.size());
  file.commit();
}

Json llama3_scaling(const Llama3Scaling& scaling) {
  return {{"rope_type", "llama3"},
          {"factor", scaling.factor},
          {"low_freq_factor", scaling.low_frequency_factor},
          {"high_freq_factor", scaling.high_frequency_factor},
          {"original_max_position_embeddings", scaling.original_context}};
}

// In the keys of Transformers 4, which 5 also reads.
Json config_of_meta_llama(const DecoderConfig& config) {
  return {{"architectures", {config.family.architecture}},
          {"model_type", config.family.model_type},
          {"vocab_size", config.vocabulary},
          {"hidden_size", config.width},
          {"intermediate_size", config.mlp_width},
          {"num_hidden_layers", config.layers},
          {"num_attention_heads", config.heads},
          {"num_key_value_heads", config.kv_heads},
          {"head_dim", config.head_size},
          {"hidden_act", "silu"},
          {"max_position_embeddings", config.context},
          {"rms_norm_eps", Json::parse(fmt::format("{}", config.norm_epsilon))},
          {"rope_theta", config.rope.theta},
          {"rope_scaling", config.rope.llama3 ? llama3_scaling(*config.rope.llama3) : Json()}};
}

Json base_settings(const ModelSource& source, const DecoderConfig& config) {
  if (!source.is_gguf() && config_file(source.folder).filename() == kMetaParamsFile)
    return config_of_meta_llama(config);
  return text_config_of(source.config_json(), source.name);
}

// Where a template's closing token is not the base's EOS, Transformers would not stop at it.
void add_token_ids(const TextConfig& text, Json& settings) {
  if (text.bos) settings["bos_token_id"] = *text.bos;
  if (text.stops.empty()) return;
  std::vector<int32_t> stops;
  for (const int32_t id : text.stops) stops.insert(id == text.eos ? stops.begin() : stops.end(), id);
  settings["eos_token_id"] = stops.size() == 1 ? Json(stops.front()) : Json(stops);
}

// Copies the tokenizer's own files if they include a tokenizer.json, which is all that some readers take.
// They are written anew if they would hide a special token that the tune writes as text.
void write_tokenizer(const Path& folder, const Usage& usage) {
  const TextConfig& config = usage.codec.config();
  if (fs::exists(config.tokenizer_source / kTokenizerFile) && usage.codec.options().special_tokens.empty()) {
    copy_tokenizer_files(config.tokenizer_source, folder);
  } else {
    write_tokenizer_files(usage.codec, folder);
  }
  const auto exported = [&](const std::optional<TemplateSource>& own) {
    return own ? std::optional(TemplateSource{usage.exported(*own), own->name}) : own;
  };
  replace_chat_templates(folder, exported(config.chat_template), exported(config.tool_template));
}

}  // namespace

void write_model_weights(const Path& folder, MergedModel& model, DType type, int64_t shard_bytes,
                         const ExportProgress& progress) {
  const std::vector<Module> modules = all_modules(model.config());
  const std::vector<Shard> shards = plan_shards(modules, type, shard_bytes);
  SortedJson places;
  int64_t total = 0;
  size_t done = 0;
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string file = shards.size() == 1
                                 ? kWeightsFile
                                 : fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, shards.size());
    write_shard(folder / file, shards[i], model, type, [&] { progress(++done, modules.size()); });
    for (const auto& [name, tensor] : shards[i].layout) places[name] = file;
    total += shards[i].bytes;
  }
  model.finish();
  const SortedJson index{{"metadata", {{"total_size", total}}}, {"weight_map", places}};
  if (shards.size() > 1) write_file(folder / kWeightsIndexFile, index.dump(2) + "\n");
}

void write_model_settings(const Path& folder, const ModelSource& source, const DecoderConfig& config,
                          const Usage& usage, DType type) {
  const TextCodec& codec = usage.codec;
  write_tokenizer(folder, usage);
  Json settings = base_settings(source, config);
  // The model's own code is not copied, and Transformers has the same.
  for (const char* key : {"quantization_config", "quantization", "auto_map", "_name_or_path"})
    settings.erase(key);
  settings["vocab_size"] = config.vocabulary;
  settings["tie_word_embeddings"] = config.tied_embeddings;
  settings["dtype"] = settings["torch_dtype"] = torch_name(type);  // for Transformers 5 and 4
  if (is_quantized(type)) settings["quantization_config"] = bitsandbytes_config(torch_name(type));
  add_token_ids(codec.config(), settings);
  write_file(folder / "config.json", to_text(settings, 2) + "\n");

  const Path own = source.folder / kGenerationFile;
  Json generation = fs::exists(own) ? read_json_object(own) : Json::object();
  generation.erase("_from_model_config");
  add_token_ids(codec.config(), generation);
  write_sampling(usage.sampling, generation);
  write_file(folder / kGenerationFile, to_text(generation, 2) + "\n");
}

bool is_model_folder_entry(const std::string& name) {
  return name == "config.json" || name == kGenerationFile || name == kWeightsFile ||
         name == kWeightsIndexFile || (name.starts_with("model-") && name.ends_with(".safetensors")) ||
         is_tokenizer_entry(name);
}

}  // namespace temper
