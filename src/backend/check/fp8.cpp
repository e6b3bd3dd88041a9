#include "backend/check/family.h"

namespace temper::cases {
namespace {

// Lines differ in size, and values within one span all the codes. The second line is zero, and the third has
// 448 for its largest.
struct RoundCase {
  int64_t lines, length;
  bool transposes = false;

  ops::Op make(CaseTensors& t) const {
    const auto value_at = [&](int64_t line, int64_t at) {
      if (line == 1) return 0.0F;
      if (line == 2 && at == length - 1) return -448.0F;
      return std::ldexp(t.random().symmetric(1), static_cast<int>(line % 7 * -3 + 4 - t.random().below(20)));
    };
    const Tensor x = transposes ? t.filled(t.act(), length, lines,
                                           [&](int64_t row, int64_t col) { return value_at(col, row); })
                                : t.filled(t.act(), lines, length, value_at);
    return ops::RoundToFp8{x, fp8_output(t, lines, length), transposes};
  }
};

void add_cases(CasesOf<ops::RoundToFp8>& cases) {
  cases.add("33x176", RoundCase{33, 176});
  cases.add("5x4112", RoundCase{5, 4112});
  cases.add("45x1040_transposed", RoundCase{45, 1040, /*transposes=*/true});
  cases.add("3x16_transposed", RoundCase{3, 16, /*transposes=*/true});
}

void add_like(Cases& cases, const ops::RoundToFp8& op) {
  cases.make<RoundCase>(op.transposes ? 45 : 5, op.transposes ? 1040 : op.x.cols, op.transposes);
}

void add_errors(ErrorModel& /*m*/, const ops::RoundToFp8& /*op*/) {}  // it is exact

struct Fp8MatmulCase {
  int64_t m, n, k;
  bool accumulate = false;

  ops::Op make(CaseTensors& t) const {
    const auto rounded = [&](int64_t rows) {
      const Tensor x = t.filled(t.act(), rows, k, [&](int64_t row, int64_t) {
        return std::ldexp(t.random().symmetric(1), static_cast<int>(row % 3));
      });
      const ops::RoundToFp8 rounding{x, fp8_output(t, rows, k)};
      t.compute(rounding);
      return rounding.out;
    };
    return ops::Fp8Matmul{rounded(m), rounded(n), accumulate ? t.input(m, n, 4) : t.output(m, n), accumulate};
  }
};

void add_cases(CasesOf<ops::Fp8Matmul>& cases) {
  cases.add("1x16x16", Fp8MatmulCase{1, 16, 16});
  cases.add("131x272x720_accumulate", Fp8MatmulCase{131, 272, 720, /*accumulate=*/true});
}

void add_like(Cases& cases, const ops::Fp8Matmul& op) {
  cases.make<Fp8MatmulCase>(131, 272, 720, op.accumulate);
}

// The sizes of the values of "a" or "b".
HostMatrix sizes_of(const ErrorModel& m, const std::string& name) {
  const HostMatrix &words = m.before.at(name + ".words"), &scales = m.before.at(name + ".scales");
  HostMatrix sizes{words.rows, ops::kCodesInWord * words.cols, {}};
  for (int64_t i = 0; i < sizes.rows * sizes.cols; ++i) {
    const auto word = static_cast<int32_t>(words.values[i / ops::kCodesInWord]);
    sizes.values.push_back(scales.values[i / sizes.cols] *
                           e4m3_to_float(word >> 8 * (i % ops::kCodesInWord) & 0x7f));
  }
  return sizes;
}

void add_errors(ErrorModel& m, const ops::Fp8Matmul& /*op*/) {
  const HostMatrix a = sizes_of(m, "a"), b = sizes_of(m, "b");
  m.add("out", [&](int64_t row, int64_t col) {
    return 0x1p-10 * dot(a, row, 0, b, col, 0, a.cols).magnitude;  // for sums that are cut to 13 bits
  });
}

}  // namespace

TEMPER_FP8_OPS(TEMPER_DEFINE_CHECKS)

}  // namespace temper::cases
