#include "jobs/export/writers.h"

#include "base/error.h"
#include "base/json.h"
#include "checkpoints/bitsandbytes.h"
#include "checkpoints/module_weights.h"
#include "formats/checkpoint.h"
#include "formats/safetensors.h"
#include "jobs/export/shards.h"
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

TensorMap merged_tensors_of(MergedModel& model, const Module& module, DType type) {
  MergedTensor weight = model.weight(module);
  weight.rows = module.row_sources(false);
  weight.columns = module.column_sources(false);
  return tensors_of(module, weight.as(stored_type(module, type), model.threads()),
                    module.has_bias ? with_bias_rows(model.bias(module), weight.rows).as(unquantized(type), 1)
                                    : HostTensor());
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
          {"rope_scaling", config.rope.llama3 ? llama3_scaling_json(*config.rope.llama3) : Json()}};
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
  const FolderLayout layout{[&](const Module& module) {
                              return tensors_of(module, {stored_type(module, type)}, {unquantized(type)});
                            },
                            [&](const Module& module) { return merged_tensors_of(model, module, type); }};
  write_shards(folder, model, layout, shard_bytes, progress);
}

Json model_settings(const ModelSource& source, const DecoderConfig& config, const TextCodec& codec,
                    DType type) {
  Json settings = base_settings(source, config);
  // The model's own code is not copied, and Transformers has the same.
  for (const char* key : {"quantization_config", "quantization", "auto_map", "_name_or_path"})
    settings.erase(key);
  settings["vocab_size"] = config.vocabulary;
  settings["tie_word_embeddings"] = config.tied_embeddings;
  settings["dtype"] = settings["torch_dtype"] = torch_name(type);  // for Transformers 5 and 4
  if (is_quantized(type)) settings["quantization_config"] = bitsandbytes_config(torch_name(type));
  add_token_ids(codec.config(), settings);
  return settings;
}

void write_model_settings(const Path& folder, const ModelSource& source, const Usage& usage,
                          const Json& settings) {
  write_tokenizer(folder, usage);
  write_file(folder / "config.json", to_text(settings, 2) + "\n");

  const Path own = source.folder / kGenerationFile;
  Json generation = fs::exists(own) ? read_json_object(own) : Json::object();
  generation.erase("_from_model_config");
  add_token_ids(usage.codec.config(), generation);
  write_sampling(usage.sampling, generation);
  write_file(folder / kGenerationFile, to_text(generation, 2) + "\n");
}

bool is_model_folder_entry(const std::string& name) {
  return name == "config.json" || name == kGenerationFile || name == kWeightsFile ||
         name == kWeightsIndexFile || (name.starts_with("model-") && name.ends_with(".safetensors")) ||
         is_tokenizer_entry(name);
}

}  // namespace temper
