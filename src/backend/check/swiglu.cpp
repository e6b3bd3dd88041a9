#include "backend/check/family.h"

namespace temper::cases {
namespace {

struct SwiGluCase {
  int64_t rows, cols;
  float bound = 6;
  bool backward = false, in_place = false;
  int64_t rank = 0;     // of the fused LoRA products
  bool sliced = false;  // gate and up lie side by side in one matrix, as do their LoRAs' thin matrices
  ops::Activation activation = kSilu;
  bool drops = false;

  ops::Op make(CaseTensors& t) const {
    const auto pair = [&](int64_t width, const auto& matrix_of) {
      if (!sliced) return std::array{matrix_of(width), matrix_of(width)};
      Slicer both{matrix_of(round_up(width, kRowAlignment) + width)};
      return std::array{both.take(width), both.take(width)};
    };
    const auto input = [&](int64_t width) { return t.input(rows, width); };
    const auto output = [&](int64_t width) { return t.output(rows, width); };
    const auto [gate, up] = pair(cols, [&](int64_t width) { return t.input(rows, width, bound); });
    if (!backward) {
      ops::SwiGlu op{.gate = gate, .up = up, .out = output(cols), .activation = activation};
      if (rank > 0) op.out_lora = {t.input(rank, cols), output(rank), 0.5F, random_mask(t, rows, drops)};
      return op;
    }
    const auto [grad_gate, grad_up] = in_place ? std::array{gate, up} : pair(cols, output);
    ops::SwiGluBackward op{gate, up, input(cols), grad_gate, grad_up};
    op.activation = activation;
    if (rank == 0) return op;
    const auto downs = pair(rank, input), grad_downs = pair(rank, output);
    op.gate_lora = {t.input(cols, rank), downs[0], grad_downs[0], t.input(kF32, cols, rank, 4), 0.5F};
    op.up_lora = {t.input(cols, rank), downs[1], grad_downs[1], t.input(kF32, cols, rank, 4), -2};
    op.out_lora = {input(rank), t.input(kF32, rank, cols, 4), random_mask(t, rows, drops)};
    return op;
  }
};

void add_cases(CasesOf<ops::SwiGlu>& cases) {
  cases.add_both_passes("70x172", SwiGluCase{70, 172});
  cases.add_both_passes("31x7_saturated", SwiGluCase{.rows = 31, .cols = 7, .bound = 150});
  cases.add_both_passes("33x172_gelu", SwiGluCase{.rows = 33, .cols = 172, .activation = kGelu});
  cases.add_both_passes("31x70_gelu_tanh_saturated",
                        SwiGluCase{.rows = 31, .cols = 70, .bound = 30, .activation = kGeluTanh});
  cases.add_both_passes("9x70_sigmoid", SwiGluCase{.rows = 9, .cols = 70, .activation = kSigmoid});
  cases.add_both_passes("9x70_clamped",
                        SwiGluCase{.rows = 9, .cols = 70, .bound = 10, .activation = kClampedSilu});
  cases.add_both_passes("33x172_rank8", SwiGluCase{.rows = 33, .cols = 172, .in_place = true, .rank = 8});
  cases.add_both_passes("70x601_rank16_dropout",
                        SwiGluCase{.rows = 70, .cols = 601, .in_place = true, .rank = 16, .drops = true});
  cases.add_both_passes("1x7_rank16", SwiGluCase{.rows = 1, .cols = 7, .rank = 16});
  cases.add_both_passes("300x600_rank16_sliced",
                        SwiGluCase{.rows = 300, .cols = 600, .in_place = true, .rank = 16, .sliced = true});
  cases.add_both_passes("70x1100_rank24_sliced",
                        SwiGluCase{.rows = 70, .cols = 1100, .in_place = true, .rank = 24, .sliced = true});
  cases.add_both_passes("1100x70_rank32", SwiGluCase{.rows = 1100, .cols = 70, .in_place = true, .rank = 32});
  cases.add_both_passes(
      "70x172_rank16_gelu_tanh",
      SwiGluCase{
          .rows = 70, .cols = 172, .in_place = true, .rank = 16, .sliced = true, .activation = kGeluTanh});
}

void add_cases(CasesOf<ops::SwiGluBackward>& cases) {
  cases.add("33x580_in_place", SwiGluCase{.rows = 33, .cols = 580, .backward = true, .in_place = true});
}

void add_swiglu_like(Cases& cases, bool backward, int64_t rank, ops::Activation activation,
                     const ops::DropoutMask& mask) {
  cases.make<SwiGluCase>(rank > 0 ? kLoraRows : kRows, rank > 0 ? kLoraCols : 172, 6.0F, backward, true, rank,
                         true, activation, mask.keys);
}

void add_like(Cases& cases, const ops::SwiGlu& op) {
  add_swiglu_like(cases, false, op.out_lora.down.cols, op.activation, op.out_lora.mask);
}

void add_like(Cases& cases, const ops::SwiGluBackward& op) {
  add_swiglu_like(cases, true, op.out_lora.grad_down.cols, op.activation, op.out_lora.mask);
}

// SwiGlu's result.
Inexact gated(const ErrorModel& m, ops::Activation activation) {
  Inexact out{m.before.at("up"), m.before.at("up")};
  const std::vector<double>& gate = m.before.at("gate").values;
  for (size_t i = 0; i < gate.size(); ++i) {
    const Activated each = activated(activation, gate[i]);
    out.value.values[i] = gated_factor(activation, out.value.values[i]);
    out.error.values[i] = each.error * abs(out.value.values[i]);
    out.value.values[i] *= each.value;
  }
  return out;
}

void add_errors(ErrorModel& m, const ops::SwiGlu& op) {
  m.errors.at("out") = gated(m, op.activation).error;
  if (op.out_lora.a) add_lora_errors(m, op.out_lora, m.once_rounded(m.wanted.at("out"), m.errors.at("out")));
}

void add_errors(ErrorModel& m, const ops::SwiGluBackward& op) {
  const HostMatrix &gate = m.before.at("gate"), &up = m.before.at("up"), &grad_out = m.before.at("grad_out");
  m.add("grad_up", [&](int64_t row, int64_t col) {
    return activated(op.activation, gate(row, col)).error * abs(grad_out(row, col));
  });
  m.add("grad_gate", [&](int64_t row, int64_t col) {
    return activated(op.activation, gate(row, col)).slope_error *
           abs(gated_factor(op.activation, up(row, col)) * grad_out(row, col));
  });
  if (!op.out_lora.grad_down) return;
  add_lora_errors(m, "gate_lora", op.gate_lora,
                  m.once_rounded(m.wanted.at("grad_gate"), m.errors.at("grad_gate")));
  add_lora_errors(m, "up_lora", op.up_lora, m.once_rounded(m.wanted.at("grad_up"), m.errors.at("grad_up")));

  const auto [value, error] = gated(m, op.activation);
  add_lora_errors(m, op.out_lora, m.once_rounded(value, error));
}

}  // namespace

TEMPER_SWIGLU_OPS(TEMPER_DEFINE_CHECKS)

}  // namespace temper::cases
