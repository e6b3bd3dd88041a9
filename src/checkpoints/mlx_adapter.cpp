#include "checkpoints/mlx_adapter.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/error.h"
#include "base/json.h"
#include "checkpoints/adapter_layout.h"
#include "checkpoints/merged_tensor.h"
#include "checkpoints/module_weights.h"
#include "formats/mlx.h"

namespace temper {
namespace {

std::string unwrapped(std::string_view path) {
  return std::string(path.substr(path.starts_with(kMlxWrapperPath) ? kMlxWrapperPath.size() : 0));
}

// A module's place as the settings have it. Outside the layers, its key is its whole path.
struct MlxPlace {
  explicit MlxPlace(const std::string& path) : key(path) {
    constexpr std::string_view kLayers = "model.layers.";
    const std::string plain = unwrapped(path);
    if (!plain.starts_with(kLayers)) return;
    key =
        std::from_chars(plain.data() + kLayers.size(), plain.data() + plain.size(), layer.emplace()).ptr + 1;
  }

  std::string key;
  std::optional<int64_t> layer;
};

int64_t stacks_of(const Module& module) { return std::max<int64_t>(module.experts, 1); }

// Only these are laid out otherwise by PEFT than by mlx-lm, whose rows are in the model's order.
std::vector<Module> experts_among(std::vector<Module> modules) {
  std::erase_if(modules, [](const Module& module) { return module.experts == 0; });
  return modules;
}

HostTensor transposed_matrix(const HostTensor& matrix) {
  const int64_t rows = matrix.shape[0], cols = matrix.shape[1];
  return reshaped(transposed_matrices(reshaped(matrix, {1, rows, cols})), {cols, rows});
}

// A module's pair, which starts as zeros and is filled from pairs of no higher rank.
class WiderPair {
 public:
  WiderPair(const Module& module, int64_t rank)
      : module_(module),
        rank_(rank),
        a_(stacks_of(module) * rank * module.in),
        b_(module.all_rows() * rank) {}

  // `own` takes the ranks from `first` on, and B's rows `rows`, or all if that is empty.
  void put(const LoraPair& own, int64_t first, const std::vector<int64_t>& rows, float factor) {
    const int64_t rank = own.b.shape[1], size = rank * module_.in;
    const std::vector<float> a = own.a.to_floats(), b = own.b.to_floats();
    for (int64_t stack = 0; stack < stacks_of(module_); ++stack)
      std::copy_n(&a[stack * size], size, &a_[(stack * rank_ + first) * module_.in]);
    for (int64_t i = 0; i < std::ssize(b); ++i)
      b_[(rows.empty() ? i / rank : rows[i / rank]) * rank_ + first + i % rank] = factor * b[i];
  }

  LoraPair finish() && {
    return {HostTensor::from_floats(std::move(a_), {stacks_of(module_) * rank_, module_.in}),
            HostTensor::from_floats(std::move(b_), {module_.all_rows(), rank_})};
  }

 private:
  const Module& module_;
  int64_t rank_;
  std::vector<float> a_, b_;
};

void refuse_other_tuning(const JsonFields& config) {
  // Early releases had a flag for DoRA.
  const std::string kind = config.flag("use_dora", false) ? "dora" : config.text("fine_tune_type", "lora");
  if (kind == "lora") return;
  if (kind != "dora" && kind != "full") config.reject("fine_tune_type", "\"lora\"");
  fail("{}: this is {}, and Temper reads only mlx-lm's LoRA; mlx_lm.fuse makes a model of it, which loads",
       config.source(), kind == "dora" ? "DoRA" : "full fine-tuning");
}

class MlxAdapterReader {
 public:
  MlxAdapterReader(const Path& folder, const MlxBase& base) : config_(folder / kAdapterConfigFile) {
    refuse_other_tuning(config_);
    read_settings(base.layers);
    adapter_.source = folder / kMlxAdapterWeightsFile;
    TensorMap tensors;
    for (auto& [key, tensor] : read_safetensors(adapter_.source)) {
      if (!tensors.emplace(unwrapped(key), std::move(tensor)).second)
        fail("{}: the tensor {} is there under two names", adapter_.source, to_text(key));
    }
    tensors_ = stored_weights(std::move(tensors), adapter_.source);
  }

  Adapter read(const MlxBase& base) && {
    for (const char* table : {kEmbeddingModule, kHeadModule}) {
      if (has_lora(table)) {
        fail("{}: the adapter has a LoRA on {}, which Temper does not support; merge it with mlx_lm.fuse",
             adapter_.source, table);
      }
    }
    std::vector<std::pair<const Module*, std::vector<Found>>> adapted;
    for (const Module& module : base.modules) {
      std::vector<Found> found = take_pairs(base.names, module);
      if (found.empty()) continue;
      adapter_.doubles_gate_up |= !are_equal(found.front().pair.a, found.back().pair.a);
      adapted.emplace_back(&module, std::move(found));
    }
    tensors_->finish();
    if (adapted.empty()) fail("{}: the adapter has no tensors for LoRA", adapter_.source);
    for (const auto& [module, found] : adapted) add(*module, found);
    return in_peft_layout(std::move(adapter_), experts_among(base.modules));
  }

 private:
  struct Found {
    LoraPair pair;
    std::vector<int64_t> rows;  // as MlxModule's
  };

  void read_settings(int64_t layers) {
    const JsonFields lora = config_.section("lora_parameters");
    adapter_.rank = lora.count("rank", {}, kMaxRank);
    adapter_.alpha = lora.positive("scale") * static_cast<double>(adapter_.rank);
    if (!std::isfinite(adapter_.scale())) lora.reject("scale", "within the range of f32");
    adapter_.dropout = lora.number("dropout", 0, 1).value_or(0);
    if (adapter_.dropout == 1) lora.reject("dropout", "below 1");
    adapter_.base_model = config_.text("model", "");
    if (lora.find("keys") != nullptr) {
      keys_.emplace();
      for (const std::string& key : lora.texts("keys")) keys_->insert(unwrapped(key));
    }
    // Early releases called it lora_layers. A number below 1 stands for all.
    const char* count_key = config_.find("lora_layers") != nullptr ? "lora_layers" : "num_layers";
    config_.at(count_key);
    const int64_t count = config_.whole(count_key, INT32_MIN, INT32_MAX).value();
    first_layer_ = count > 0 ? layers - count : 0;
  }

  bool has_lora(const std::string& path) const {
    return tensors_->has(path + ".lora_a") || tensors_->has(path + ".lora_b");
  }

  bool settings_adapt(const std::string& path) const {
    const MlxPlace place(path);
    if (keys_ && keys_->contains(path)) return true;
    return place.layer && *place.layer >= first_layer_ && (!keys_ || keys_->contains(place.key));
  }

  // A module that the settings adapt may lack its tensors: mlx-lm then leaves its B at zero.
  std::vector<Found> take_pairs(const MlxNames& names, const Module& module) {
    std::vector<Found> found;
    for (const auto& [whole_path, part, rows] : names.parts_of(module)) {
      const std::string path = unwrapped(whole_path);
      if (!part.is_linear() || !has_lora(path)) continue;
      if (!settings_adapt(path)) {
        fail("{}: there is a LoRA on {}, which num_layers and keys in {} leave out", adapter_.source, path,
             kAdapterConfigFile);
      }
      found.push_back({take_pair(path, part), rows});
    }
    return found;
  }

  LoraPair take_pair(const std::string& path, const Module& part) {
    const int64_t rank = adapter_.rank, experts = part.experts;
    const auto take = [&](const char* leaf, const std::vector<int64_t>& shape) {
      return tensors_->take(path + leaf, shape);
    };
    if (experts == 0)
      return {transposed_matrix(take(".lora_a", {part.in, rank})),
              transposed_matrix(take(".lora_b", {rank, part.out}))};
    return {reshaped(take(".lora_a", {experts, rank, part.in}), {experts * rank, part.in}),
            reshaped(take(".lora_b", {experts, part.out, rank}), {part.all_rows(), rank})};
  }

  // Where the experts' gate and up have an A each, those are stacked, and their B matrices lie along a
  // diagonal.
  void add(const Module& module, const std::vector<Found>& found) {
    LoraPair pair = found.front().pair;
    if (module.is_gate_up()) {
      WiderPair both(module, adapter_.rank_of(module));
      const int64_t second = adapter_.doubles_gate_up ? adapter_.rank : 0;
      for (size_t i = 0; i < found.size(); ++i)
        both.put(found[i].pair, i == 0 ? 0 : second, found[i].rows, 1);
      pair = std::move(both).finish();
    }
    module.is_parameter ? adapter_.parameters.insert(module.weight_name())
                        : adapter_.targets.insert(module.name);
    adapter_.tensors[adapter_key(module.name, 'A')] = pair.a;
    adapter_.tensors[adapter_key(module.name, 'B')] = pair.b;
  }

  JsonFields config_;
  Adapter adapter_;
  std::unique_ptr<Weights> tensors_;
  std::optional<std::set<std::string>> keys_;
  int64_t first_layer_ = 0;
};

// `pair` is that of the whole module, as a model has it.
void add_mlx_pair(const LoraPair& pair, const MlxModule& part, DType type, TensorMap& tensors) {
  const Module& module = part.module;
  const int64_t rank = pair.b.shape[1];
  const std::string a_key = part.path + ".lora_a", b_key = part.path + ".lora_b";
  const HostTensor a = MergedTensor{.name = a_key, .base = pair.a}.as(type, 1);
  const HostTensor b = MergedTensor{.name = b_key, .base = pair.b, .rows = part.rows}.as(type, 1);
  tensors[a_key] = module.experts > 0 ? reshaped(a, {module.experts, rank, module.in}) : transposed_matrix(a);
  tensors[b_key] =
      module.experts > 0 ? reshaped(b, {module.experts, module.out, rank}) : transposed_matrix(b);
}

}  // namespace

bool is_mlx_adapter(const JsonFields& config) {
  return config.find("peft_type") == nullptr &&
         (config.find("lora_parameters") != nullptr || config.find("fine_tune_type") != nullptr);
}

Adapter read_mlx_adapter(const Path& folder, const MlxBase& base) {
  return MlxAdapterReader(folder, base).read(base);
}

void write_mlx_adapter(const Path& folder, const Adapter& adapter, const MlxBase& base, DType type) {
  TEMPER_ASSERT(adapter.whole_modules.empty());
  std::vector<Module> modules = base.modules;
  std::erase_if(modules, [&](const Module& module) { return !adapter.adapts(module); });
  // There is one rank and one scale, so lower ranks are filled with zeros, and B takes other scales.
  int64_t rank = 0;
  for (const Module& module : modules) rank = std::max(rank, adapter.rank_of(module));
  const TensorMap own = in_model_layout(adapter, experts_among(modules)).tensors;
  TensorMap tensors;
  std::set<std::string> keys;
  int64_t first_layer = base.layers - 1;
  for (const Module& module : modules) {
    WiderPair wider(module, rank);
    wider.put({own.at(adapter_key(module.name, 'A')), own.at(adapter_key(module.name, 'B'))}, 0, {},
              adapter.scale_of(module) / adapter.scale());
    const LoraPair pair = std::move(wider).finish();
    for (const MlxModule& part : base.names.parts_of(module)) {
      add_mlx_pair(pair, part, type, tensors);
      const MlxPlace place(part.path);
      keys.insert(place.key);
      first_layer = std::min(first_layer, place.layer.value_or(first_layer));
    }
  }
  Json config{{"model", adapter.base_model},
              {"fine_tune_type", "lora"},
              {"num_layers", base.layers - first_layer},
              {"lora_parameters",
               {{"rank", rank}, {"scale", adapter.scale()}, {"dropout", adapter.dropout}, {"keys", keys}}}};
  if (!adapter.base_revision.empty()) config["revision"] = adapter.base_revision;
  write_safetensors(folder / kMlxAdapterWeightsFile, tensors, kMlxNote);
  write_file(folder / kAdapterConfigFile, to_text(config, 2) + "\n");
}

}  // namespace temper
