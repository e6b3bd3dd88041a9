#include <algorithm>
#include <map>

#include "base/random.h"
#include "checkpoints/weights.h"
#include "quant/quantize.h"
#include "system/parallel_for.h"

namespace temper {
namespace {

// Billions of values are wanted, so matrices are views that follow each other round one small pool. Where
// earlier views are kept, as the CPU keeps those that it does not quantise, a lap gets a new pool with the
// same values, so that the model takes its real memory.
class NoisePool {
 public:
  NoisePool(uint64_t seed, DType type) : seed_(seed), type_(type), block_(block_of(type)) {
    Random random(seed);
    // Uniform noise with a standard deviation of 0.02.
    std::vector<uint16_t> values(kNoiseValues);
    for (uint16_t& value : values)
      value = (type == DType::kF16 ? float_to_f16 : float_to_bf16)(random.symmetric(0.0346F));
    HostTensor noise{DType::kBF16, {1, kNoiseValues}, values.data()};
    if (type == DType::kF32) noise = HostTensor::from_floats(noise.to_floats(), noise.shape);
    if (is_quantized(type)) noise = quantize(noise, type);
    noise_.assign(static_cast<const char*>(noise.data), noise.bytes());
  }

  HostTensor take(const std::vector<int64_t>& shape) {
    HostTensor tensor{type_, shape};
    if (is_quantized(type_)) tensor.shape = {tensor.rows(), shape.back()};
    const int64_t alignment = 32 * block_.values;
    const int64_t count = round_up(tensor.count(), alignment);
    if (next_ + count > kLapValues) {
      next_ = ++laps_ * alignment;  // no two laps start at the same place
      if (pool_.use_count() > 1) capacity_ = 0;
    }
    if (next_ + count > capacity_) {
      // Only pages that get filled take up memory.
      capacity_ = std::max(kLapValues, round_up(next_ + count, kPieceValues) + kNoiseValues);
      pool_.reset(new char[bytes_of(capacity_)]);
      pieces_ = next_ / kPieceValues;
    }
    fill_to(next_ + count);
    tensor.data = pool_.get() + bytes_of(next_);
    tensor.owner = pool_;
    next_ += count;
    return tensor;
  }

 private:
  static constexpr int64_t kNoiseValues = 1 << 20;
  static constexpr int64_t kPieceValues = kNoiseValues / 64;
  static constexpr int64_t kLapValues = 8 * kNoiseValues;

  int64_t bytes_of(int64_t values) const { return values / block_.values * block_.bytes; }

  // Each piece is copied from a random place in the noise. Most of the time goes to page faults.
  void fill_to(int64_t end) {
    const int64_t missing = std::max<int64_t>(ceil_div(end, kPieceValues) - pieces_, 0);
    parallel_for(missing, threads_for(missing * kPieceValues), [&](int64_t i) {
      const int64_t first = Random(seed_, 1 + pieces_ + i).below(kNoiseValues - kPieceValues);
      std::copy_n(&noise_[bytes_of(first)], bytes_of(kPieceValues),
                  pool_.get() + bytes_of((pieces_ + i) * kPieceValues));
    });
    pieces_ += missing;
  }

  uint64_t seed_;
  DType type_;
  BlockSize block_;
  std::string noise_;
  std::shared_ptr<char[]> pool_;
  int64_t capacity_ = 0;  // in values
  int64_t pieces_ = 0;    // up to the last that is filled
  int64_t next_ = 0;
  int64_t laps_ = 0;
};

class RandomWeights final : public Weights {
 public:
  RandomWeights(uint64_t seed, std::map<std::string, DType> types) : seed_(seed), types_(std::move(types)) {}

  DType type_of(const std::string& name) const override {
    if (name.ends_with("norm.weight") || name.ends_with("bias")) return DType::kF32;
    return types_.contains(name) ? types_.at(name) : DType::kBF16;
  }

  HostTensor take(const std::string& name, const std::vector<int64_t>& shape) override {
    if (shape.size() == 1 || name.ends_with("bias")) {
      const int64_t count = HostTensor{DType::kF32, shape}.count();
      return HostTensor::from_floats(std::vector<float>(count, name.ends_with("bias") ? 0 : 1), shape);
    }
    return pools_.try_emplace(type_of(name), seed_, type_of(name)).first->second.take(shape);
  }

 private:
  uint64_t seed_;
  std::map<std::string, DType> types_;
  std::map<DType, NoisePool> pools_;
};

}  // namespace

std::unique_ptr<Weights> random_weights(uint64_t seed, std::map<std::string, DType> types) {
  return std::make_unique<RandomWeights>(seed, std::move(types));
}

}  // namespace temper
