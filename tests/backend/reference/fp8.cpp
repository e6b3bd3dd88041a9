#include "backend/reference/loops.h"

namespace temper::reference {
namespace {

uint8_t& code_at(const ops::Fp8Rows& matrix, int64_t row, int64_t col) {
  return (&element<uint8_t>(matrix.words, 0, 0))[4 * row * matrix.words.stride + col];
}

double value_at(const ops::Fp8Rows& matrix, int64_t row, int64_t col) {
  return get(matrix.scales, 0, row) * e4m3_to_float(code_at(matrix, row, col));
}

// The nearest of all codes, and of two the even one.
uint8_t nearest_code(double value) {
  uint8_t best = 0;
  const auto distance = [&](uint8_t code) { return std::abs(e4m3_to_float(code) - std::abs(value)); };
  for (uint8_t code = 1; code < 0x7f; ++code) {
    if (distance(code) < distance(best) || (distance(code) == distance(best) && code % 2 == 0)) best = code;
  }
  return best > 0 && value < 0 ? best + 0x80 : best;
}

}  // namespace

// An absent result, as in a norm, has no rows.
void run_op(const ops::RoundToFp8& op) {
  const auto x = [&](int64_t r, int64_t c) { return op.transposes ? get(op.x, c, r) : get(op.x, r, c); };
  for (int64_t r = 0; r < op.out.words.rows; ++r) {
    double largest = 0x1p-87;
    bool is_finite = true;
    for (int64_t c = 0; c < op.out.width(); ++c) {
      is_finite &= std::isfinite(x(r, c));
      largest = std::max(largest, std::abs(x(r, c)));
    }
    double unit = std::ldexp(1, is_finite ? std::ilogb(largest) - 7 : 0);  // of a bf16's last place
    if (largest > 255 * unit) unit *= 2;
    const double units = std::ceil(largest / unit);
    const double factor = std::floor(448 * 0x1p14 / units) * 0x1p-14 / unit;
    set(op.out.scales, 0, r, is_finite ? static_cast<float>(units * unit) * (1.0F / 448) : NAN);
    for (int64_t c = 0; c < op.out.width(); ++c)
      code_at(op.out, r, c) = nearest_code(static_cast<float>(x(r, c) * factor));
  }
}

void run_op(const ops::Fp8Matmul& op) {
  assign(op.out, [&](int64_t r, int64_t c) {
    return (op.accumulate ? get(op.out, r, c) : 0) +
           sum(op.a.width(), [&](int64_t k) { return value_at(op.a, r, k) * value_at(op.b, c, k); });
  });
}

}  // namespace temper::reference
