#include "diffusion/lora_file.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "base/finite.h"
#include "base/json.h"
#include "base/log.h"
#include "diffusion/lora_names.h"
#include "models/json_fields.h"

namespace temper {
namespace {

// PEFT's settings, which diffusers may save in a file's header.
class SavedSettings {
 public:
  explicit SavedSettings(const Path& file) : source_(file.string()) {
    const std::string text = read_safetensors_note(file, "lora_adapter_metadata");
    if (text.empty()) return;
    const Json all = parse_json(text, source_);
    constexpr std::string_view kPrefix = "transformer.";
    for (const auto& [key, value] : all.items())
      settings_[key.starts_with(kPrefix) ? key.substr(kPrefix.size()) : key] = value;
  }

  double scale_of(const std::string& module, int64_t rank) const {
    const JsonFields fields(settings_, source_);
    const auto r = static_cast<double>(rank);
    double alpha = fields.positive("lora_alpha", r);
    if (const auto pattern = fields.object("alpha_pattern")) {
      for (const auto& [name, value] : settings_.at("alpha_pattern").items()) {
        if (name.find_first_of("*+[(|^$\\") != std::string::npos)
          fields.reject("alpha_pattern", "by modules' names");
        if (!names_module(name, module)) continue;
        alpha = pattern->positive(name.c_str());
        break;
      }
    }
    return alpha / (fields.flag("use_rslora", false) ? std::sqrt(r) : r);
  }

 private:
  std::string source_;
  Json settings_ = Json::object();
};

struct StoredUpdate {
  std::string module;
  std::array<std::optional<HostTensor>, 3> parts;  // by LoraKey::Part
};

std::map<std::string, StoredUpdate> group_by_target(const TensorMap& tensors, const Path& file) {
  std::map<std::string, StoredUpdate> updates;
  int64_t left_out = 0;
  for (const auto& [name, tensor] : tensors) {
    if (is_for_text_encoder(name)) {
      ++left_out;
      continue;
    }
    const std::optional<LoraKey> key = parse_lora_key(name);
    if (!key)
      fail("the tensor {} is no part of a plain LoRA; DoRA, LoHa and LoKr are not supported", to_text(name));
    StoredUpdate& update = updates[key->target()];
    update.module = key->module;
    if (std::exchange(update.parts.at(key->part), tensor))
      fail("the tensor {} is there under two names", to_text(name));
  }
  if (left_out > 0) warn("{}: its {} tensors for the text encoders are not applied", file.string(), left_out);
  if (updates.empty()) fail("it has no LoRA tensors for the image transformer");
  return updates;
}

void check_shapes(const StoredUpdate& update, const LoraTarget& target) {
  const auto& [a, b, alpha] = update.parts;
  const std::string name = to_text(update.module);
  if (!a || !b) fail("{} lacks its {} matrix", name, a ? "B (up)" : "A (down)");
  int64_t out = 0;
  for (const Module& module : target.modules) out += module.out;
  const int64_t in = target.modules[0].in;
  const int64_t rank = a->shape.empty() ? 0 : a->shape[0];
  if (rank == 0 || a->shape != std::vector{rank, in} || b->shape != std::vector{out, rank} ||
      !is_float(a->type) || !is_float(b->type)) {
    fail("{} has matrices {}{} and {}{}, but this model calls for floats of [rank, {}] and [{}, rank]", name,
         name_of(a->type), a->shape, name_of(b->type), b->shape, in, out);
  }
  if (alpha && (alpha->count() != 1 || !(is_float(alpha->type) || alpha->type == DType::kI32)))
    fail("{} has an alpha that is not one number", name);
}

double alpha_of(const HostTensor& alpha) {
  if (is_float(alpha.type)) return alpha.to_floats()[0];
  int32_t whole = 0;
  std::memcpy(&whole, alpha.data, sizeof(whole));
  return whole;
}

LoraUpdates read_lora_file(const Path& file, const DenoiserConfig& config) {
  const TensorMap tensors = read_safetensors(file);
  const SavedSettings settings(file);
  const auto targets = lora_targets(config);
  LoraUpdates updates;
  naming(file.string(), [&] {
    for (const auto& [name, stored] : group_by_target(tensors, file)) {
      const auto target = targets.find(name);
      if (target == targets.end()) {
        fail("{} has no module {}: the LoRA may be for another model",
             config.is_flux() ? "FLUX.1" : "Z-Image", to_text(stored.module));
      }
      check_shapes(stored, target->second);
      const HostTensor& a = stored.parts[LoraKey::kA].value();
      const int64_t rank = a.shape[0];
      const auto& alpha = stored.parts[LoraKey::kAlpha];
      const double scale =
          alpha ? alpha_of(*alpha) / static_cast<double>(rank) : settings.scale_of(stored.module, rank);
      std::vector<float> b = stored.parts[LoraKey::kB].value().to_floats();
      if (target->second.swaps_halves) std::rotate(b.begin(), b.begin() + std::ssize(b) / 2, b.end());
      if (!std::isfinite(scale) || !all_finite(a.to_floats()) || !all_finite(b))
        fail("{} has values that are not finite", to_text(stored.module));
      auto rows = b.begin();
      for (const Module& module : target->second.modules) {
        const HostTensor part = HostTensor::from_floats({rows, rows + module.out * rank}, {module.out, rank});
        updates.insert({module.name, {{a, part}, static_cast<float>(scale)}});
        rows += module.out * rank;
      }
    }
  });
  return updates;
}

// A module's updates as one pair of this rank, with the scales in B and zeros to fill it.
LoraPair stacked(const LoraUpdates& updates, const std::string& module, int64_t rank) {
  const auto [first, last] = updates.equal_range(module);
  const int64_t in = first->second.pair.a.shape[1];
  const int64_t out = first->second.pair.b.shape[0];
  std::vector<float> a(rank * in);
  std::vector<float> b(out * rank);
  int64_t taken = 0;
  for (auto each = first; each != last; ++each) {
    const auto& [pair, scale] = each->second;
    const int64_t own = pair.a.shape[0];
    convert(pair.a.type, pair.a.data, DType::kF32, &a[taken * in], own * in);
    const std::vector<float> values = pair.b.to_floats();
    for (int64_t i = 0; i < out * own; ++i) b[i / own * rank + taken + i % own] = scale * values[i];
    taken += own;
  }
  return {HostTensor::from_floats(std::move(a), {rank, in}),
          HostTensor::from_floats(std::move(b), {out, rank})};
}

int64_t rank_of(const LoraUpdates& updates, const std::string& module) {
  int64_t rank = 0;
  for (auto [each, last] = updates.equal_range(module); each != last; ++each)
    rank += each->second.pair.a.shape[0];
  return rank;
}

class WeightsWithUpdates final : public Weights {
 public:
  WeightsWithUpdates(std::unique_ptr<Weights> base, LoraUpdates updates)
      : base_(std::move(base)), updates_(std::move(updates)) {}

  DType type_of(const std::string& name) const override { return base_->type_of(name); }
  void finish() override { base_->finish(); }

  HostTensor take(const std::string& name, const std::vector<int64_t>& shape) override {
    HostTensor tensor = base_->take(name, shape);
    const std::string module = name.substr(0, name.rfind('.'));
    if (!name.ends_with(".weight") || !updates_.contains(module)) return tensor;
    return MergedTensor{name, tensor, stacked(updates_, module, rank_of(updates_, module))}.as(tensor.type,
                                                                                               0);
  }

 private:
  std::unique_ptr<Weights> base_;
  LoraUpdates updates_;
};

}  // namespace

LoraUpdates read_lora(const Path& place, const DenoiserConfig& config) {
  std::error_code absent;
  if (std::filesystem::exists(place / kAdapterConfigFile, absent))
    return updates_of(read_adapter(place), config);
  return read_lora_file(std::filesystem::is_directory(place, absent) ? place / kLoraFile : place, config);
}

LoraUpdates updates_of(const Adapter& adapter, const DenoiserConfig& config) {
  const auto tensors = stored_weights(adapter.tensors, adapter.source);
  LoraUpdates updates;
  for (const Module& module : all_projections(config)) {
    if (!adapter.adapts(module.name)) continue;
    updates.insert({module.name,
                    {{tensors->take(adapter_key(module.name, 'A'), {adapter.rank, module.in}),
                      tensors->take(adapter_key(module.name, 'B'), {module.out, adapter.rank})},
                     adapter.scale()}});
  }
  tensors->finish();
  if (updates.empty()) fail("{}: the adapter has no tensors for LoRA", adapter.source.string());
  return updates;
}

void add_updates(LoraUpdates& all, const LoraUpdates& more, double strength) {
  for (const auto& [module, update] : more)
    all.insert({module, {update.pair, update.scale * static_cast<float>(strength)}});
}

Adapter adapter_of(const LoraUpdates& updates) {
  Adapter adapter{.for_images = true};
  for (const auto& [module, update] : updates)
    adapter.rank = std::max(adapter.rank, rank_of(updates, module));
  if (adapter.rank > kMaxRank)
    fail("the LoRAs' ranks add up to {}, and the most is {}", adapter.rank, kMaxRank);
  adapter.alpha = static_cast<double>(adapter.rank);
  for (auto each = updates.begin(); each != updates.end(); each = updates.upper_bound(each->first)) {
    const auto [a, b] = stacked(updates, each->first, adapter.rank);
    adapter.tensors[adapter_key(each->first, 'A')] = a;
    adapter.tensors[adapter_key(each->first, 'B')] = b;
  }
  return adapter;
}

void write_lora(const Path& file, const Adapter& adapter, const DenoiserConfig& config) {
  const char* prefix = config.is_flux() ? "transformer" : "diffusion_model";
  TensorMap tensors;
  for (const auto& [module, update] : updates_of(adapter, config)) {
    const auto add = [&, &path = module](char matrix, const HostTensor& values, float factor) {
      const std::string key = fmt::format("{}.{}.lora_{}.weight", prefix, path, matrix);
      tensors[key] = MergedTensor{.name = key, .base = values, .factor = factor}.as(DType::kF16, 1);
    };
    add('A', update.pair.a, 1);
    add('B', update.pair.b, update.scale);
  }
  write_safetensors(file, tensors);
}

std::unique_ptr<Weights> merged_weights(std::unique_ptr<Weights> base, const LoraUpdates& updates) {
  return std::make_unique<WeightsWithUpdates>(std::move(base), updates);
}

}  // namespace temper
