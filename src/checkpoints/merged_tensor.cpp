#include "checkpoints/merged_tensor.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "backend/cpu/gemm.h"
#include "base/digest.h"
#include "checkpoints/weights.h"
#include "formats/safetensors.h"
#include "quant/quantize.h"
#include "quant/rows.h"
#include "system/parallel_for.h"

namespace temper {
namespace {

constexpr int64_t kSlabRows = 16 * cpu::kGemmRows;

// The absolute values of a slab of rows.
struct Magnitudes {
  float largest = 0;
  double sum = 0;
  bool rounded = false;  // found only for Fidelity::kEveryBit
};

// Works out a tensor in slabs of rows. A vector is one row.
class Slabs {
 public:
  explicit Slabs(const MergedTensor& tensor)
      : tensor_(tensor),
        cols_(tensor.base.shape.back()),
        rows_(tensor.rows.empty() ? tensor.base.rows() : std::ssize(tensor.rows)),
        magnitudes_(ceil_div(rows_, kSlabRows)) {
    if (!tensor.lora) return;
    a_ = tensor.lora->a.to_floats();
    b_ = tensor.lora->b.to_floats();
    rank_ = tensor.lora->b.shape[1];
    expert_rows_ = tensor.base.rows() / (tensor.lora->a.shape[0] / rank_);
  }

  // `type` must store each row by itself: a float, or one of GGUF's.
  HostTensor as(DType type, int threads) {
    HostTensor result{type, tensor_.rows.empty() ? tensor_.base.shape : std::vector{rows_, cols_}};
    const int64_t row_bytes = result.bytes() / rows_;
    char* const bytes = result.allocate();
    parallel_for(std::ssize(magnitudes_), threads_for(result.count(), threads), [&](int64_t slab) {
      const int64_t first = slab * kSlabRows;
      const int64_t count = std::min(kSlabRows, rows_ - first);
      std::vector<float> values = values_of(first, count);
      magnitudes_[slab] = magnitudes_of(values);
      if (tensor_.stochastic && (type == DType::kF16 || type == DType::kBF16))
        round_stochastically(type, values, random_for(type, slab));
      char* const to = bytes + first * row_bytes;
      store(type, values, to);
      if (tensor_.fidelity == Fidelity::kEveryBit && is_float(type))
        magnitudes_[slab].rounded = HostTensor{type, {count, cols_}, to}.to_floats() != values;
    });
    return result;
  }

  // What as(type) has lost beyond the tensor's fidelity, as a phrase, or nothing.
  std::string shortfall(DType type) const {
    Magnitudes all;
    for (const Magnitudes& slab : magnitudes_)
      all = {std::max(all.largest, slab.largest), all.sum + slab.sum, all.rounded || slab.rounded};
    if (type == DType::kF16 && all.largest >= 65520)
      return fmt::format("the value {} is too large for f16", all.largest);
    if (all.rounded) return fmt::format("{} cannot hold its values exactly", name_of(type));
    // f16's subnormals are 2^-24 apart, so those below 2^-17 have fewer bits than bf16's 8.
    const double mean = all.sum / static_cast<double>(rows_ * cols_);
    if (type == DType::kF16 && tensor_.fidelity == Fidelity::kSmallValues && mean > 0 && mean < 0x1p-17)
      return fmt::format("values of about {:.1e} are too small for f16", mean);
    return "";
  }

 private:
  int64_t source_of(int64_t row) const { return tensor_.rows.empty() ? row : tensor_.rows[row]; }

  // For neighbouring rows of the base that are all one expert's.
  void merge_rows(int64_t source, int64_t count, float* to) {
    decode_rows({tensor_.base.type, {tensor_.base.rows(), cols_}, tensor_.base.data}, source, count, to);
    if (!tensor_.lora) return;
    using cpu::Matrix;
    // NOLINTNEXTLINE(modernize-make-unique): that would zero the whole block
    const std::unique_ptr<cpu::PackedBlock> packed(new cpu::PackedBlock);
    cpu::gemm({Matrix::of(&b_[source * rank_], count, rank_, rank_),
               Matrix::of(&a_[source / expert_rows_ * rank_ * cols_], rank_, cols_, cols_),
               Matrix::of(to, count, cols_, cols_), tensor_.scale, true},
              *packed);
  }

  std::vector<float> values_of(int64_t first, int64_t count) {
    std::vector<float> values(count * cols_);
    for (int64_t done = 0, run = 0; done < count; done += run) {
      const int64_t source = source_of(first + done);
      for (run = 1; done + run < count && source_of(first + done + run) == source + run &&
                    (source + run) % expert_rows_ != 0;)
        ++run;
      merge_rows(source, run, &values[done * cols_]);
    }
    if (!tensor_.columns.empty()) {
      const std::vector<float> unordered = values;
      for (int64_t i = 0; i < count * cols_; ++i)
        values[i] = unordered[i - i % cols_ + tensor_.columns[i % cols_]];
    }
    if (tensor_.addend != 0 || tensor_.factor != 1) {
      for (float& value : values) value = (value + tensor_.addend) * tensor_.factor;
    }
    return values;
  }

  static Magnitudes magnitudes_of(const std::vector<float>& values) {
    Magnitudes found;
    for (const float value : values) {
      if (!std::isfinite(value)) fail("a value is {}: the model's weights or its adapter are damaged", value);
      found.largest = std::max(found.largest, std::abs(value));
      found.sum += std::abs(value);
    }
    return found;
  }

  // The seed depends on the type: a device rounds an f16 export again to bf16, and the two must be
  // independent.
  Random random_for(DType type, int64_t slab) const {
    const std::string seed = digest(fmt::format("{} {}", tensor_.name, name_of(type)));
    return Random(std::stoull(seed.substr(0, 16), nullptr, 16), slab);
  }

  void store(DType type, const std::vector<float>& values, char* to) const {
    if (is_quantized(type)) {
      const HostTensor rows{DType::kF32, {std::ssize(values) / cols_, cols_}, values.data()};
      const HostTensor blocks = quantize(rows, type, 1);
      std::memcpy(to, blocks.data, blocks.bytes());
    } else if (type == DType::kF16) {
      std::ranges::transform(values, reinterpret_cast<uint16_t*>(to), float_to_f16);
    } else {
      convert(DType::kF32, values.data(), type, to, std::ssize(values));
    }
  }

  const MergedTensor& tensor_;
  int64_t cols_;
  int64_t rows_;
  std::vector<Magnitudes> magnitudes_;  // of each slab
  int64_t rank_ = 0;
  int64_t expert_rows_ = INT64_MAX;
  std::vector<float> a_, b_;
};

}  // namespace

HostTensor MergedTensor::as(DType type, int threads) const {
  // An unchanged tensor keeps its blocks, since quantising it again would add error.
  if (is_gguf_type(type) && type == base.type && !lora && addend == 0 && factor == 1 && columns.empty())
    return rows.empty() ? base : select_rows({type, {base.rows(), base.shape.back()}, base.data}, rows);
  Slabs slabs(*this);
  HostTensor result = naming(name, [&] {
    const bool by_rows = is_float(type) || is_gguf_type(type);
    const HostTensor done = slabs.as(by_rows ? type : DType::kF32, threads);
    release_pages(base);
    return by_rows ? done : quantize(done, type, threads);
  });
  if (const std::string lost = slabs.shortfall(type); !lost.empty())
    throw NarrowTypeError(fmt::format("{}: {}", name, lost));
  return result;
}

}  // namespace temper
