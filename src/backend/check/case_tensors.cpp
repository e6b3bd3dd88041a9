#include "backend/check/case_tensors.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "base/error.h"
#include "base/integers.h"
#include "quant/random_matrix.h"

namespace temper {
namespace {

constexpr int64_t kGuardRows = 1;              // above and below
constexpr int64_t kGuardCols = kRowAlignment;  // to the left; at least as many to the right
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr int64_t kGuardBytes = 16;  // on either side of a row of bytes
constexpr uint8_t kGuardByte = 0xff;

// Of either sign and below 1 in magnitude. One in 64 is subnormal.
uint16_t random_f16(Random& random) {
  const int64_t exponent = random.below(64) == 0 ? 0 : 12 + random.below(3);
  return static_cast<uint16_t>((random.next() & 0x83ffU) | (exponent << 10));
}

void store_weight(DType type, bool is_guard, Random& random, char* to) {
  if (type == DType::kF16) {
    constexpr uint16_t kF16Nan = 0x7e00;
    const uint16_t bits = is_guard ? kF16Nan : random_f16(random);
    std::memcpy(to, &bits, sizeof(bits));
  } else {
    const float value = is_guard ? kNan : random.symmetric(1);
    convert(DType::kF32, &value, type, to, 1);
  }
}

}  // namespace

Tensor CaseTensors::view_in(const Tensor& whole, int64_t rows, int64_t cols) {
  wholes_.push_back(whole);
  return whole.slice_rows(kGuardRows, rows).slice_cols(kGuardCols, cols);
}

Tensor CaseTensors::output(DType type, int64_t rows, int64_t cols) {
  // Operands of one shape get different strides, which shows a kernel that uses one for another.
  const int64_t right = kGuardCols * (1 + std::ssize(wholes_));
  const Tensor whole =
      tested_.allocate(type, rows + 2 * kGuardRows, kGuardCols + round_up(cols, kRowAlignment) + right);
  if (type != DType::kI32) tested_.write(whole, std::vector<float>(whole.rows * whole.cols, kNan));
  return view_in(whole, rows, cols);
}

Tensor CaseTensors::filled(DType type, int64_t rows, int64_t cols, const ValueAt& value_at) {
  std::vector<float> values(rows * cols);
  for (int64_t i = 0; i < rows * cols; ++i) values[i] = value_at(i / cols, i % cols);
  Tensor view = output(type, rows, cols);
  tested_.write(view, values);
  return view;
}

Tensor CaseTensors::input(DType type, int64_t rows, int64_t cols, float bound) {
  return filled(type, rows, cols, [&](int64_t, int64_t) { return random_.symmetric(bound); });
}

Tensor CaseTensors::integers(const std::vector<int32_t>& values) {
  return integer_rows(values, std::ssize(values));
}

Tensor CaseTensors::integer_rows(const std::vector<int32_t>& values, int64_t cols) {
  Tensor view = output(DType::kI32, std::ssize(values) / cols, cols);
  tested_.write(view, values);
  return view;
}

Tensor CaseTensors::indices(int64_t count, int64_t limit) {
  std::vector<int32_t> values(count);
  for (int32_t& value : values) value = static_cast<int32_t>(random_.below(limit));
  values.front() = static_cast<int32_t>(limit - 1);
  return integers(values);
}

Tensor CaseTensors::bytes(const std::vector<uint8_t>& values) {
  std::vector<uint8_t> padded(round_up(std::ssize(values), kGuardBytes) + 2 * kGuardBytes, kGuardByte);
  std::copy(values.begin(), values.end(), padded.begin() + kGuardBytes);
  wholes_.push_back(tested_.allocate(DType::kU8, 1, std::ssize(padded)));
  tested_.write(wholes_.back(), DType::kU8, padded.data());
  return wholes_.back().slice_cols(kGuardBytes, std::ssize(values));
}

Tensor CaseTensors::quantized_weight(DType type, int64_t rows, int64_t cols) {
  const HostTensor matrix = random_quantized(type, rows, cols, random_);
  const auto* const data = static_cast<const uint8_t*>(matrix.data);
  const std::vector<uint8_t> stored(data, data + matrix.bytes());
  const Tensor memory = bytes(stored);
  Tensor weight{memory.buffer, memory.offset, type, rows, cols, cols};
  tested_.write(weight, type, stored.data());  // a backend may lay the type out in its own way
  return weight;
}

Tensor CaseTensors::weight(DType stored, int64_t rows, int64_t cols) {
  if (is_quantized(stored)) return quantized_weight(stored, rows, cols);
  const int64_t whole_rows = rows + 2 * kGuardRows;
  const int64_t whole_cols = (cols + 2 * kGuardCols) | 1;
  const auto bytes = std::make_shared<std::vector<char>>(1 + whole_rows * whole_cols * size_of(stored));
  char* const data = bytes->data() + 1;
  for (int64_t i = 0; i < whole_rows * whole_cols; ++i) {
    const int64_t row = i / whole_cols - kGuardRows, col = i % whole_cols - kGuardCols;
    const bool is_guard = row < 0 || row >= rows || col < 0 || col >= cols;
    store_weight(stored, is_guard, random_, data + i * size_of(stored));
  }
  return view_in(tested_.load_weight({stored, {whole_rows, whole_cols}, data, bytes}), rows, cols);
}

Tensor CaseTensors::whole_of(const Tensor& view) const {
  const auto whole = std::ranges::find(wholes_, view.buffer, &Tensor::buffer);
  TEMPER_ASSERT(whole != wholes_.end());
  return *whole;
}

}  // namespace temper
