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

void add_lora_errors(ErrorModel& m, const ops::LoraInput& lora, const Inexact& x) {
  const HostMatrix& a = m.before.at("lora.a");
  m.add("lora.down", [&](int64_t row, int64_t j) { return abs(lora.scale) * product_error(x, row, a, j); });
}

void add_lora_errors(ErrorModel& m, const ops::LoraInputGradient& lora, const Inexact& x) {
  const Inexact columns = x.transposed();
  const HostMatrix grad_down = transposed(m.before.at("lora.grad_down"));
  m.add("lora.grad_a", [&](int64_t j, int64_t col) { return product_error(columns, col, grad_down, j); });
  m.add_relative("lora.grad_a", sum_error(lora.grad_down.rows), m.before.at("lora.grad_a"));
}

namespace {

struct LoraDownCase {
  int64_t rows, cols, rank;
  bool backward = false, drops = true;
  int64_t parts = 1;

  ops::Op make(CaseTensors& t) const {
    const Tensor x = t.input(rows, cols);
    const ops::DropoutMask mask = random_mask(t, rows, drops);
    if (backward)
      return ops::LoraDownBackward{x, {t.input(rows, rank), t.input(kF32, rank, cols, 4), mask}, parts};
    return ops::LoraDown{x, {t.input(rank, cols), t.output(rows, rank), 0.5F, mask}, parts};
  }
};

void add_cases(CasesOf<ops::LoraDown>& cases) {
  cases.add_both_passes("1x7_rank8", LoraDownCase{1, 7, 8});
  cases.add_both_passes("300x601_rank16", LoraDownCase{300, 601, 16});
  cases.add_both_passes("70x172_rank24", LoraDownCase{70, 172, 24});
  cases.add_both_passes("70x601_three_parts", LoraDownCase{.rows = 70, .cols = 601, .rank = 48, .parts = 3});
}

void add_like(Cases& cases, const ops::LoraDown& op) {
  cases.make<LoraDownCase>(kLoraRows, kLoraCols, op.lora.down.cols, false, op.lora.mask.keys, op.parts);
}

void add_like(Cases& cases, const ops::LoraDownBackward& op) {
  cases.make<LoraDownCase>(kLoraRows, kLoraCols, op.lora.grad_down.cols, true, op.lora.mask.keys, op.parts);
}

void add_errors(ErrorModel& m, const ops::LoraDown& op) {
  add_lora_errors(m, op.lora, Inexact::exactly(m.before.at("x")));
}
void add_errors(ErrorModel& m, const ops::LoraDownBackward& op) {
  add_lora_errors(m, op.lora, Inexact::exactly(m.before.at("x")));
}

struct DroppedProductCase {
  int64_t rows, cols;
  int64_t rank, parts;
  bool addend = false;

  ops::Op make(CaseTensors& t) const {
    return ops::DroppedProduct{
        t.input(rows, rank),  t.input(rank, cols),  addend ? t.input(rows, cols) : Tensor(),
        t.output(rows, cols), random_mask(t, rows), parts};
  }
};

void add_cases(CasesOf<ops::DroppedProduct>& cases) {
  cases.add("1x7_rank8", DroppedProductCase{1, 7, 8, 1});
  cases.add("270x301_four_parts_addend", DroppedProductCase{270, 301, 96, 4, /*addend=*/true});
}

void add_like(Cases& cases, const ops::DroppedProduct& op) {
  cases.add(joined(op.addend), DroppedProductCase{70, 172, 72, 3, static_cast<bool>(op.addend)});
}

// The sum of the parts may be rounded before it meets the addend.
void add_errors(ErrorModel& m, const ops::DroppedProduct& /*op*/) {
  const HostMatrix &grad_down = m.before.at("grad_down"), a = transposed(m.before.at("a"));
  m.add("out", [&](int64_t row, int64_t col) {
    const double addend = size_or(m, "addend", row, col, 0);
    return sum_error(a.cols) * dot(grad_down, row, 0, a, col, 0, a.cols).magnitude +
           (addend > 0 ? m.act_rounding * (abs(m.wanted.at("out")(row, col)) + addend) : 0);
  });
}

struct LoraBackwardCase {
  int64_t rows, cols, rank;
  bool sliced = false;  // dy, down and grad_down are the second halves of their matrices
  size_t parts = 1;     // each later one is narrower

  ops::Op make(CaseTensors& t) const {
    const auto part = [&](int64_t width, bool is_output) {
      const int64_t before = sliced ? round_up(width, kRowAlignment) : 0;
      return (is_output ? t.output(rows, before + width) : t.input(rows, before + width))
          .slice_cols(before, width);
    };
    ops::LoraBackward op;
    int64_t width = cols;
    for (size_t i = 0; i < parts; ++i, width = ceil_div(width, 2)) {
      op.parts.at(i) = {part(width, false),
                        {t.input(width, rank), part(rank, false), part(rank, true),
                         t.input(kF32, width, rank, 4), 0.5F + 0.25F * static_cast<float>(i)}};
    }
    return op;
  }
};

void add_cases(CasesOf<ops::LoraBackward>& cases) {
  cases.add("33x172_rank8", LoraBackwardCase{33, 172, 8});
  cases.add("1x7_rank16", LoraBackwardCase{1, 7, 16});
  cases.add("300x600_rank16_sliced", LoraBackwardCase{300, 600, 16, /*sliced=*/true});
  cases.add("70x1100_rank24_sliced", LoraBackwardCase{70, 1100, 24, /*sliced=*/true});
  cases.add("70x1100_rank16_three_parts", LoraBackwardCase{.rows = 70, .cols = 1100, .rank = 16, .parts = 3});
  cases.add("33x40_rank32_two_parts", LoraBackwardCase{.rows = 33, .cols = 40, .rank = 32, .parts = 2});
  // More steps than a large GPU has teams.
  cases.add("4300x300_rank16", LoraBackwardCase{4300, 300, 16});
  cases.add("1100x70_rank32", LoraBackwardCase{1100, 70, 32});
}

void add_like(Cases& cases, const ops::LoraBackward& op) {
  cases.make<LoraBackwardCase>(kLoraRows, kLoraCols, op.parts[0].lora.b.cols, true, op.count());
}

void add_errors(ErrorModel& m, const ops::LoraBackward& op) {
  for (size_t i = 0; i < op.count(); ++i) {
    const std::string number = i > 0 ? std::to_string(i) : "";
    add_lora_errors(m, "lora" + number, op.parts.at(i).lora,
                    Inexact::exactly(m.before.at("grad_out" + number)));
  }
}

}  // namespace

TEMPER_LORA_OPS(TEMPER_DEFINE_CHECKS)

}  // namespace temper::cases
