// The CPU gains nothing from FP8. It rounds as a GPU does, as the reference for those.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "backend/cpu/rows.h"

namespace temper::cpu {
namespace {

constexpr uint32_t kMagnitude = 0x7fffffffU, kInfinity = 0x7f800000U;

uint8_t* codes_of(const ops::Fp8Rows& matrix, int64_t row) {
  return reinterpret_cast<uint8_t*>(Matrix::of(matrix.words).address(row));
}

// For a size of at most 448.
uint8_t to_e4m3(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value), size = bits & kMagnitude;
  // Numbers from 2^14 are 2^-9 apart, as subnormal codes are.
  const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(size) + 0x1p14F) & 0xffU;
  const uint32_t normal = ((size + 0x7ffffU + (size >> 20 & 1U)) >> 20) - (120U << 3);
  const uint32_t code = size < std::bit_cast<uint32_t>(0x1p-6F) ? subnormal : normal;
  return static_cast<uint8_t>(code == 0 ? 0 : code | (bits >> 24 & 0x80U));
}

// Returns the scale.
float round_row(const float* from, int64_t step, uint8_t* to, int64_t count) {
  uint32_t largest = 0;
  for (int64_t i = 0; i < count; ++i)
    largest = std::max(largest, std::bit_cast<uint32_t>(from[i * step]) & kMagnitude);
  const uint32_t size = std::clamp((largest + 0xffffU) >> 16, 40U << 7, 0x7f7fU);  // as a bf16
  const uint32_t quotient = (448U << 14) / (128 + size % 128);
  const float inverse = std::ldexp(static_cast<float>(quotient), 120 - static_cast<int>(size >> 7));
  for (int64_t i = 0; i < count; ++i) to[i] = to_e4m3(from[i * step] * inverse);
  return largest >= kInfinity ? std::numeric_limits<float>::quiet_NaN()
                              : std::bit_cast<float>(size << 16) * (1.0F / 448);
}

void widen(Context& context, const ops::Fp8Rows& from, int64_t first, const Tensor& to) {
  static const auto values = [] {
    std::array<float, 256> all{};
    for (size_t code = 0; code < all.size(); ++code) all[code] = e4m3_to_float(static_cast<uint8_t>(code));
    return all;
  }();
  for_each_row(context, to, [&](int64_t row) {
    const uint8_t* const codes = codes_of(from, first + row);
    const float scale = *floats(from.scales, 0, first + row);
    std::transform(codes, codes + to.cols, floats(to, row),
                   [&](uint8_t code) { return scale * values[code]; });
  });
}

Tensor shape_of(const ops::Fp8Rows& matrix) {
  return {.rows = matrix.words.rows, .cols = matrix.width(), .stride = matrix.width()};
}

}  // namespace

void run(const ops::RoundToFp8& op, Context& context) {
  for_each_row(context, shape_of(op.out), [&](int64_t row) {
    *floats(op.out.scales, 0, row) =
        op.transposes ? round_row(floats(op.x, 0, row), op.x.stride, codes_of(op.out, row), op.x.rows)
                      : round_row(floats(op.x, row), 1, codes_of(op.out, row), op.x.cols);
  });
}

void reserve_for(const ops::Fp8Matmul& op, Context& context) {
  context.widened.reserve(op.out.rows * op.a.width());
  reserve_chunk(context, shape_of(op.b));
}

void run(const ops::Fp8Matmul& op, Context& context) {
  Tensor a = shape_of(op.a);
  a.buffer = {std::shared_ptr<void>(), context.widened.data()};
  widen(context, op.a, 0, a);
  for_each_chunk(context, shape_of(op.b), [&](int64_t first, const Tensor& b) {
    widen(context, op.b, first, b);
    run(ops::Matmul{.a = a, .b = b, .out = op.out.slice_cols(first, b.rows), .accumulate = op.accumulate},
        context);
  });
}

}  // namespace temper::cpu
