#pragma once

#include "ops/op.h"

#define TEMPER_FP8_OPS(X) X(RoundToFp8) X(Fp8Matmul)

namespace temper::ops {

constexpr int64_t kFp8Alignment = 16;  // a row's values are a multiple of this
constexpr int64_t kCodesInWord = 4;

// A matrix as E4M3 codes, to nearest and ties to even, with a scale for each row. A row's largest size
// becomes 448, so that an outlier, which would have the largest error, has none. That size is first rounded
// up to a bf16 L, of at least 2^-87. The scale is L times the f32 nearest 1/448, and values are multiplied by
// 448 / L, cut to 16 bits or 15. That is exact for bf16, so every backend finds the same codes. No code is
// -0, which gfx942 reads as NaN. A row that is not finite has NaN for its scale.
struct Fp8Rows {
  Tensor words;   // i32 [n, width / kCodesInWord], the first code in the lowest byte
  Tensor scales;  // f32 [1, n]

  explicit operator bool() const { return static_cast<bool>(words); }
  int64_t width() const { return words.cols * kCodesInWord; }

  void describe(Signature& s, Access access, Shape of_values, std::string_view words_name = "fp8.words",
                std::string_view scales_name = "fp8.scales") {
    if (of_values.cols % kFp8Alignment != 0)
      s.refuse("wanted rows of a multiple of {} values for FP8, got {}", {kFp8Alignment, of_values.cols});
    s.add(access, words_name, words, kI32, {of_values.rows, of_values.cols / kCodesInWord});
    s.add(access, scales_name, scales, kF32, {1, of_values.rows});
  }
};

// out = x, or its transpose. Norms have this fused: see their `fp8`.
struct RoundToFp8 {
  static constexpr OpInfo kInfo{"round_to_fp8", kLight};
  Tensor x;  // act
  Fp8Rows out;
  bool transposes = false;

  void describe(Signature& s) {
    s.in("x", x, s.act);
    out.describe(s, kWrite, transposes ? Shape(x.cols, x.rows) : Shape(x));
  }
};

// out = a b^T, or out += that. Matrix units may keep only 13 bits of their sums.
struct Fp8Matmul {
  static constexpr OpInfo kInfo{"fp8_matmul", kHeavy};
  Fp8Rows a;   // [m, k]
  Fp8Rows b;   // [n, k]
  Tensor out;  // act [m, n], where n is a multiple of kFp8Alignment too
  bool accumulate = false;

  void describe(Signature& s) {
    s.add(accumulate ? kReadWrite : kWrite, "out", out, s.act,
          {out.rows, out.cols / kFp8Alignment * kFp8Alignment});
    a.describe(s, kRead, {out.rows, a.width()}, "a.words", "a.scales");
    b.describe(s, kRead, {out.cols, a.width()}, "b.words", "b.scales");
  }
  // In operations of bf16, which take twice as long.
  Cost cost() const { return {product_operations(out, a.width()) / 2}; }
  std::string kind() const { return "n=" + std::to_string(out.cols) + " k=" + std::to_string(a.width()); }
};

}  // namespace temper::ops
