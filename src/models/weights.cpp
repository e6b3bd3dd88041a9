#include "models/weights.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/quantize.h"
#include "base/random.h"
#include "base/share_out.h"
#include "models/bitsandbytes.h"

namespace temper {
namespace {

// Only linear layers inside the blocks compute with quantised weights.
bool is_projection(const std::string& name) { return name.ends_with("_proj.weight"); }

class StoredWeights final : public Weights {
 public:
  StoredWeights(TensorMap tensors, const Path& source)
      : tensors_(std::move(tensors)), source_(source.string()) {}

  DType type_of(const std::string& name) const override {
    if (const auto type = bitsandbytes_type(tensors_, name)) return is_projection(name) ? *type : DType::kF32;
    const auto found = tensors_.find(name);
    return found != tensors_.end() && is_float(found->second.type) ? found->second.type : DType::kBF16;
  }

  HostTensor take(const std::string& name, const std::vector<int64_t>& shape) override {
    if (shape.size() == 2 && (is_projection(name) || name == "lm_head.weight") &&
        bitsandbytes_type(tensors_, name))
      return take_quantized(name, shape[0], shape[1]);
    auto entry = tensors_.extract(name);
    if (!entry) fail("{}: the tensor {} is missing", source_, name);
    const HostTensor& tensor = entry.mapped();
    if (tensor.shape != shape || !is_float(tensor.type)) {
      fail("{}: the tensor {} is {}{}, but the configuration calls for floats of shape {}", source_, name,
           name_of(tensor.type), tensor.shape, shape);
    }
    return tensor;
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
  HostTensor take_quantized(const std::string& name, int64_t rows, int64_t cols) {
    HostTensor matrix = naming(source_, [&] { return take_bitsandbytes(tensors_, name, rows, cols); });
    if (is_projection(name)) return matrix;
    inform("{}: {} is decoded while loading, so it saves no memory", source_, name);
    std::vector<float> values(matrix.count());
    dequantize(matrix.type, matrix.data, rows, cols, 0, rows, values.data());
    return HostTensor::from_floats(std::move(values), matrix.shape);
  }

  TensorMap tensors_;
  std::string source_;
};

// Billions of values are wanted, so matrices are views that follow each other round one pool. While earlier
// views are kept, as the CPU keeps them, there are new pools instead, so that the model takes its real
// memory.
class RandomWeights final : public Weights {
 public:
  explicit RandomWeights(uint64_t seed) : seed_(seed), noise_(kNoiseValues) {
    Random random(seed);
    // Uniform noise with a standard deviation of 0.02.
    for (uint16_t& value : noise_) value = float_to_bf16(random.symmetric(0.0346F));
  }

  DType type_of(const std::string& name) const override {
    return name.ends_with("norm.weight") ? DType::kF32 : DType::kBF16;
  }

  HostTensor take(const std::string& /*name*/, const std::vector<int64_t>& shape) override {
    if (shape.size() == 1) return HostTensor::from_floats(std::vector<float>(shape[0], 1), shape);
    HostTensor tensor{DType::kBF16, shape};
    const int64_t count = round_up(tensor.count(), kAlignment);
    // No two laps start at the same place.
    if (next_ + count > capacity_ && pool_.use_count() == 1) next_ = ++laps_ * kAlignment;
    if (next_ + count > capacity_) {
      // Only pages that get filled take up memory.
      capacity_ = std::max(kPoolValues, round_up(count, kPieceValues) + kNoiseValues);
      pool_.reset(new uint16_t[capacity_]);
      earlier_pieces_ += pieces_;
      next_ = laps_ = pieces_ = 0;
    }
    fill_to(next_ + count);
    tensor.data = pool_.get() + next_;
    tensor.owner = pool_;
    next_ += count;
    return tensor;
  }

 private:
  static constexpr int64_t kNoiseValues = 1 << 20;
  static constexpr int64_t kPieceValues = kNoiseValues / 64;
  static constexpr int64_t kPoolValues = kGiB / 2;
  static constexpr int64_t kAlignment = 32;

  // Each piece is copied from a random place in the noise. Most of the time goes to page faults.
  void fill_to(int64_t end) {
    const int64_t missing = std::max<int64_t>(ceil_div(end, kPieceValues) - pieces_, 0);
    share_out(missing, threads_for(missing * kPieceValues), [&](int64_t i) {
      const int64_t first =
          Random(seed_, 1 + earlier_pieces_ + pieces_ + i).below(kNoiseValues - kPieceValues);
      std::copy_n(noise_.begin() + first, kPieceValues, pool_.get() + (pieces_ + i) * kPieceValues);
    });
    pieces_ += missing;
  }

  uint64_t seed_;
  std::vector<uint16_t> noise_;
  std::shared_ptr<uint16_t[]> pool_;
  int64_t capacity_ = 0;  // in values
  int64_t pieces_ = 0;    // that are filled
  int64_t earlier_pieces_ = 0;
  int64_t next_ = 0;
  int64_t laps_ = 0;
};

}  // namespace

bool are_equal(const HostTensor& a, const HostTensor& b) {
  return a.type == b.type && a.shape == b.shape && std::memcmp(a.data, b.data, a.bytes()) == 0;
}

std::unique_ptr<Weights> stored_weights(TensorMap tensors, const Path& source) {
  return std::make_unique<StoredWeights>(std::move(tensors), source);
}

std::unique_ptr<Weights> random_weights(uint64_t seed) { return std::make_unique<RandomWeights>(seed); }

}  // namespace temper
