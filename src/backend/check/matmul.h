#pragma once

#include "backend/check/family.h"

namespace temper::cases {

struct MatmulCase {
  ops::Layout layout;
  std::array<int64_t, 3> mnk;
  int64_t extra = 0;            // the second product's k
  std::optional<DType> stored;  // b is a weight of this type
  float scale = 1;
  bool accumulate = false, f32 = false;
  // The extra factor continues the main one in memory. k is then a multiple of kRowAlignment.
  bool joined_a = false, joined_b = false;
  bool addend = false;

  ops::Op make(CaseTensors& t) const {
    const auto factors = [&](int64_t outer, bool k_first, bool joined, std::optional<DType> weight) {
      const auto one = [&](int64_t k, std::optional<DType> type) {
        const int64_t rows = k_first ? k : outer, cols = k_first ? outer : k;
        return type ? t.weight(*type, rows, cols) : t.input(rows, cols);
      };
      const int64_t k = mnk[2];
      if (!joined) return std::array{one(k, weight), extra > 0 ? one(extra, {}) : Tensor()};
      const Tensor both = one(k + extra, {});
      return k_first ? std::array{both.slice_rows(0, k), both.slice_rows(k, extra)}
                     : std::array{both.slice_cols(0, k), both.slice_cols(k, extra)};
    };
    const int64_t m = mnk[0], n = mnk[1];
    const auto [a, extra_a] = factors(m, layout == kTN, joined_a, {});
    const auto [b, extra_b] = factors(n, layout != kNT, joined_b, stored);
    const DType out = f32 ? kF32 : t.act();
    return ops::Matmul{layout,  a,          b,
                       extra_a, extra_b,    accumulate ? t.input(out, m, n, 4) : t.output(out, m, n),
                       scale,   accumulate, addend ? t.input(out, m, n, 4) : Tensor()};
  }
};

}  // namespace temper::cases
