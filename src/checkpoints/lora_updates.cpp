#include "checkpoints/lora_updates.h"

#include <algorithm>

#include "base/error.h"

namespace temper {
namespace {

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
    return with_updates(tensor, updates_, module, tensor.type);
  }

 private:
  std::unique_ptr<Weights> base_;
  LoraUpdates updates_;
};

}  // namespace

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

HostTensor with_updates(const HostTensor& weight, const LoraUpdates& updates, const std::string& module,
                        DType type) {
  return MergedTensor{module, weight, stacked(updates, module, rank_of(updates, module))}.as(type, 0);
}

std::unique_ptr<Weights> merged_weights(std::unique_ptr<Weights> base, const LoraUpdates& updates) {
  return std::make_unique<WeightsWithUpdates>(std::move(base), updates);
}

std::string underscored(std::string path) {
  std::replace(path.begin(), path.end(), '.', '_');
  return path;
}

}  // namespace temper
