#include "models/merged_tensor.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "backend/cpu/gemm.h"
#include "base/error.h"
#include "base/quantize.h"
#include "base/share_out.h"
#include "formats/safetensors.h"
#include "models/matrix_rows.h"

namespace temper {
namespace {

constexpr int64_t kSlabRows = 16 * cpu::kGemmRows;

// Works out a tensor in slabs of rows. A vector is one row.
class Slabs {
 public:
  explicit Slabs(const MergedTensor& tensor)
      : tensor_(tensor), cols_(tensor.base.shape.back()), rows_(tensor.base.count() / cols_) {
    if (!tensor.lora) return;
    a_ = tensor.lora->a.to_floats();
    b_ = tensor.lora->b.to_floats();
    rank_ = tensor.lora->a.shape[0];
  }

  // For a type that rounds each row by itself.
  HostTensor as(DType type, int threads) {
    HostTensor result{type, tensor_.base.shape};
    const int64_t row_bytes = result.bytes() / rows_;
    const std::shared_ptr<char[]> bytes(new char[result.bytes()]);
    share_out(ceil_div(rows_, kSlabRows), threads_for(result.count(), threads), [&](int64_t slab) {
      const int64_t first = slab * kSlabRows;
      const int64_t count = std::min(kSlabRows, rows_ - first);
      round_to(type, values_of(first, count), bytes.get() + first * row_bytes);
    });
    result.data = bytes.get();
    result.owner = bytes;
    return result;
  }

 private:
  std::vector<float> values_of(int64_t first, int64_t count) {
    std::vector<float> values(count * cols_);
    decode_rows({tensor_.base.type, {rows_, cols_}, tensor_.base.data}, first, count, values.data());
    if (tensor_.lora) {
      using cpu::Matrix;
      const std::unique_ptr<cpu::PackedBlock> packed(new cpu::PackedBlock);
      cpu::gemm(
          {Matrix::of(&b_[first * rank_], count, rank_, rank_), Matrix::of(a_.data(), rank_, cols_, cols_),
           Matrix::of(values.data(), count, cols_, cols_), tensor_.scale, true},
          *packed);
    }
    if (tensor_.addend != 0 || tensor_.factor != 1) {
      for (float& value : values) value = (value + tensor_.addend) * tensor_.factor;
    }
    return values;
  }

  void round_to(DType type, const std::vector<float>& values, char* to) const {
    const float limit = type == DType::kF16 ? 65520 : INFINITY;
    const auto wrong = std::ranges::find_if(values, [&](float value) { return !(std::abs(value) < limit); });
    if (wrong != values.end()) {
      if (std::isfinite(*wrong)) fail("the value {} is too large for f16: use --type bf16", *wrong);
      fail("a value is {}: the model's weights or its adapter are damaged", *wrong);
    }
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
  int64_t rank_ = 0;
  std::vector<float> a_, b_;
};

}  // namespace

HostTensor MergedTensor::as(DType type, int threads) const {
  // Quantising again what came out of the same blocks would only lose more.
  if (is_gguf_type(type) && type == base.type && !lora && addend == 0 && factor == 1) return base;
  return naming(name, [&] {
    const bool by_rows = is_float(type) || is_gguf_type(type);
    const HostTensor result = Slabs(*this).as(by_rows ? type : DType::kF32, threads);
    release_pages(base);
    return by_rows ? result : quantize(result, type, threads);
  });
}

}  // namespace temper
