#include "models/weights.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/random.h"

namespace temper {
namespace {

class StoredWeights final : public Weights {
 public:
  StoredWeights(TensorMap tensors, const Path& source)
      : tensors_(std::move(tensors)), source_(source.string()) {}

  DType type_of(const std::string& name) const override {
    const auto found = tensors_.find(name);
    return found != tensors_.end() && is_float(found->second.type) ? found->second.type : DType::kBF16;
  }

  HostTensor take(const std::string& name, const std::vector<int64_t>& shape) override {
    auto entry = tensors_.extract(name);
    if (!entry) fail("{}: the tensor {} is missing", source_, name);
    const HostTensor& tensor = entry.mapped();
    if (tensor.shape != shape || !is_float(tensor.type)) {
      fail("{}: the tensor {} is {}{}, but the configuration calls for floats of shape {}", source_, name,
           name_of(tensor.type), tensor.shape, shape);
    }
    return tensor;
  }

  bool differs(const std::string& name, const HostTensor& original) override {
    const auto found = tensors_.find(name);
    if (found == tensors_.end()) return false;
    const HostTensor& tensor = found->second;
    if (tensor.type != original.type || tensor.shape != original.shape ||
        std::memcmp(tensor.data, original.data, tensor.bytes()) != 0) {
      return true;
    }
    tensors_.erase(found);
    return false;
  }

  void finish() override {
    const size_t frequencies =
        std::erase_if(tensors_, [](const auto& entry) { return entry.first.ends_with(".inv_freq"); });
    if (frequencies > 0)
      inform("{}: RoPE frequencies come from the configuration, not from the stored inv_freq", source_);
    if (tensors_.empty()) return;
    fail("{}: the model has no place for the tensor {}{}", source_, to_text(tensors_.begin()->first),
         tensors_.size() > 1 ? fmt::format(" and {} more", tensors_.size() - 1) : "");
  }

 private:
  TensorMap tensors_;
  std::string source_;
};

class RandomWeights final : public Weights {
 public:
  explicit RandomWeights(uint64_t seed) : random_(seed), noise_(kNoiseValues) {
    // Uniform noise with a standard deviation of 0.02.
    for (uint16_t& value : noise_) value = float_to_bf16(random_.symmetric(0.0346F));
  }

  // Billions of values are wanted, so they are copied from random places in a pool.
  HostTensor take(const std::string& /*name*/, const std::vector<int64_t>& shape) override {
    if (shape.size() == 1) return HostTensor::from_floats(std::vector<float>(shape[0], 1), shape);
    HostTensor tensor{DType::kBF16, shape};
    auto values = std::make_shared<std::vector<uint16_t>>();
    values->reserve(tensor.count());
    while (const int64_t count = std::min<int64_t>(kNoiseValues / 64, tensor.count() - std::ssize(*values))) {
      const auto first = noise_.begin() + random_.below(kNoiseValues - count);
      values->insert(values->end(), first, first + count);
    }
    tensor.data = values->data();
    tensor.owner = values;
    return tensor;
  }

 private:
  static constexpr int64_t kNoiseValues = 1 << 20;

  Random random_;
  std::vector<uint16_t> noise_;
};

}  // namespace

std::unique_ptr<Weights> stored_weights(TensorMap tensors, const Path& source) {
  return std::make_unique<StoredWeights>(std::move(tensors), source);
}

std::unique_ptr<Weights> random_weights(uint64_t seed) { return std::make_unique<RandomWeights>(seed); }

}  // namespace temper
