#include "backend/check/family.h"

namespace temper::cases {

void add_lora_errors(ErrorModel& m, const std::string& name, const ops::LoraOutputGradient& lora,
                     const Inexact& dy) {
  const HostMatrix b = transposed(m.before.at(name + ".b")), down = transposed(m.before.at(name + ".down"));
  const Inexact columns = dy.transposed();
  m.add(name + ".grad_down",
        [&](int64_t row, int64_t j) { return abs(lora.scale) * product_error(dy, row, b, j); });
  m.add(name + ".grad_b", [&](int64_t col, int64_t j) { return product_error(columns, col, down, j); });
  m.add_relative(name + ".grad_b", sum_error(down.cols), m.before.at(name + ".grad_b"));
}

namespace {

struct LoraBackwardCase {
  int64_t rows, cols, rank;
  bool sliced = false;  // dy, down and grad_down are the second halves of their matrices

  ops::Op make(CaseTensors& t) const {
    const auto part = [&](int64_t width, bool is_output) {
      const int64_t before = sliced ? round_up(width, kRowAlignment) : 0;
      return (is_output ? t.output(rows, before + width) : t.input(rows, before + width))
          .slice_cols(before, width);
    };
    return ops::LoraBackward{
        part(cols, false),
        {t.input(cols, rank), part(rank, false), part(rank, true), t.input(kF32, cols, rank, 4), 0.5F}};
  }
};

void add_cases(CasesOf<ops::LoraBackward>& cases) {
  cases.add("33x172_rank8", LoraBackwardCase{33, 172, 8});
  cases.add("1x7_rank16", LoraBackwardCase{1, 7, 16});
  cases.add("300x600_rank16_sliced", LoraBackwardCase{300, 600, 16, /*sliced=*/true});
  cases.add("70x1100_rank24_sliced", LoraBackwardCase{70, 1100, 24, /*sliced=*/true});
  // More steps than a large GPU has teams.
  cases.add("4300x300_rank16", LoraBackwardCase{4300, 300, 16});
  cases.add("1100x70_rank32", LoraBackwardCase{1100, 70, 32});
}

void add_like(Cases& cases, const ops::LoraBackward& op) {
  cases.make<LoraBackwardCase>(kLoraRows, kLoraCols, op.lora.b.cols, true);
}

void add_errors(ErrorModel& m, const ops::LoraBackward& op) {
  const HostMatrix& dy = m.before.at("grad_out");
  add_lora_errors(m, "lora", op.lora, {dy, {dy.rows, dy.cols, std::vector<double>(dy.values.size())}});
}

}  // namespace

TEMPER_LORA_OPS(TEMPER_DEFINE_CHECKS)

}  // namespace temper::cases
