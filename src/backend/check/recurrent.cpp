#include "backend/check/family.h"

namespace temper::cases {
namespace {

// The tokens of one sequence: how many, and the position of the first.
struct Piece {
  int32_t tokens, position = 0;
};
using Pieces = std::vector<Piece>;

// Sequences that start on a chunk's edge and off it, are shorter than the convolution, and span several
// chunks.
const Pieces kPacked{{32}, {1}, {2}, {70}, {5}, {29}};
const Pieces kFewPacked{{3}, {67}};
// Decoding, short prompts that go on and that start, and a longer one.
const Pieces kInPass{{1, 9}, {2, 1}, {1}, {3}, {37, 2}, {1, 1}, {4, 70}};
const Pieces kFewInPass{{1, 9}, {2}, {3, 1}};

Tensor positions_of(CaseTensors& t, const Pieces& pieces) {
  std::vector<int32_t> positions;
  for (const auto [tokens, first] : pieces) {
    for (int32_t i = 0; i < tokens; ++i) positions.push_back(first + i);
  }
  return t.integers(positions);
}

struct CausalConvCase {
  Pieces pieces;
  int64_t channels, taps;
  bool gated = false, bias = false, state = false, backward = false;

  // The rows of a state are in no order, and one is not used.
  ops::CausalConv inputs(CaseTensors& t) const {
    ops::CausalConv op{.weight = t.input(kF32, 1, channels * taps),
                       .bias = bias ? t.input(kF32, 1, channels) : Tensor(),
                       .positions = positions_of(t, pieces)};
    for (Tensor* input : {&op.x, &op.in_gate, &op.out_gate}) {
      if (gated || input == &op.x) *input = t.input(op.positions.cols, channels);
    }
    if (!state) return op;
    const std::vector<int32_t> order = distinct_indices(t, std::ssize(pieces), std::ssize(pieces) + 1);
    std::vector<int32_t> rows;
    for (size_t i = 0; i < pieces.size(); ++i) rows.resize(rows.size() + pieces[i].tokens, order[i]);
    op.rows = t.integers(rows);
    op.state = t.input(kF32, std::ssize(pieces) + 1, (taps - 1) * channels);
    return op;
  }

  ops::Op make(CaseTensors& t) const {
    ops::CausalConv op = inputs(t);
    const auto output = [&](bool wanted) { return wanted ? t.output(op.x.rows, channels) : Tensor(); };
    op.out = output(!backward);
    if (!backward) return op;
    return ops::CausalConvBackward{op, t.input(op.x.rows, channels), output(true), output(gated),
                                   output(gated)};
  }
};

void add_cases(CasesOf<ops::CausalConv>& cases) {
  cases.add_both_passes("264x4_packed", CausalConvCase{kPacked, 264, 4});
  cases.add_both_passes("24x3_gates_bias_packed",
                        CausalConvCase{kPacked, 24, 3, /*gated=*/true, /*bias=*/true});
  cases.add("264x4_state", CausalConvCase{.pieces = kInPass, .channels = 264, .taps = 4, .state = true});
  cases.add("24x3_gates_state",
            CausalConvCase{.pieces = kInPass, .channels = 24, .taps = 3, .gated = true, .state = true});
}

void add_conv_like(Cases& cases, const ops::CausalConv& op, bool backward) {
  cases.add(joined(op.taps(), op.in_gate, op.bias, op.state),
            CausalConvCase{op.state ? kInPass : kFewPacked, 24, op.taps(), as_field(op.in_gate),
                           as_field(op.bias), as_field(op.state), backward});
}

void add_like(Cases& cases, const ops::CausalConv& op) { add_conv_like(cases, op, false); }
void add_like(Cases& cases, const ops::CausalConvBackward& op) { add_conv_like(cases, op.forward, true); }

// For results whose terms cancel, and whose rows feed each other: the error is relative to the largest value
// in these columns of any row.
void add_of_largest(ErrorModel& m, std::string_view name, double relative, int64_t first = 0,
                    int64_t end = INT64_MAX) {
  const HostMatrix& wanted = m.wanted.at(name);
  double largest = 0;
  for (int64_t row = 0; row < wanted.rows; ++row) {
    for (int64_t col = first; col < std::min(end, wanted.cols); ++col)
      largest = std::max(largest, abs(wanted(row, col)));
  }
  m.add(name, [&](int64_t, int64_t col) { return col >= first && col < end ? relative * largest : 0; });
}

// A few steps in f32, among them a GPU's reciprocal, which is good to 7 parts in a million.
constexpr double kSigmoidError = 2e-5;

void add_to_each_result(ErrorModel& m, double relative) {
  for (const auto& [name, error] : m.errors) add_of_largest(m, name, relative);
}

void add_errors(ErrorModel& m, const ops::CausalConv& /*op*/) { add_to_each_result(m, kSigmoidError); }
void add_errors(ErrorModel& m, const ops::CausalConvBackward& /*op*/) {
  add_to_each_result(m, kSigmoidError);
}

constexpr ops::DeltaHeads kRealHeads{1, 2, 128, 128};
constexpr ops::DeltaHeads small_heads(int64_t key_heads, int64_t group, ops::HeadOrder order) {
  return {key_heads, key_heads * group, 24, 40, order};
}

// Even heads remember hundreds of tokens, and odd ones a few. One token's gates are saturated.
ops::DeltaGates delta_gates(CaseTensors& t, int64_t tokens, int64_t heads) {
  const auto gate = [&](float extreme) {
    return t.filled(t.act(), tokens, heads, [&](int64_t row, int64_t col) {
      return row == 41 ? extreme * (col % 2 == 0 ? -1.0F : 1.0F) : t.random().symmetric(3);
    });
  };
  const auto a_log = [&](int64_t, int64_t head) {
    return t.random().symmetric(0.5F) - (head % 2 == 0 ? 5.0F : 0.5F);
  };
  return {gate(100), gate(200), t.filled(kF32, 1, heads, a_log), t.input(kF32, 1, heads)};
}

// As after SiLU, all heads lean one way, so keys overlap. They differ in length.
struct DeltaRuleCase {
  Pieces pieces;
  ops::DeltaHeads heads;
  bool state = false, backward = false;

  ops::Op make(CaseTensors& t) const {
    const Tensor positions = positions_of(t, pieces);
    const int64_t tokens = positions.cols;
    const Tensor qkv = t.filled(t.act(), tokens, heads.qkv_width(), [&](int64_t row, int64_t col) {
      return (0.5F + t.random().symmetric(1)) *
             (1 + 0.25F * static_cast<float>((row + col / heads.key_size) % 3));
    });
    ops::DeltaRule op{.qkv = qkv, .gates = delta_gates(t, tokens, heads.value_heads), .heads = heads};
    (state ? op.state : op.positions) = state ? t.input(kF32, 1, heads.state_width(), 0.25F) : positions;
    if (backward) {
      return ops::DeltaRuleBackward{op, t.input(tokens, heads.value_width(), 0.5F),
                                    t.output(tokens, qkv.cols), t.output(tokens, heads.value_heads),
                                    t.output(tokens, heads.value_heads)};
    }
    op.out = t.output(tokens, heads.value_width());
    return op;
  }
};

void add_cases(CasesOf<ops::DeltaRule>& cases) {
  using enum ops::HeadOrder;
  cases.add_both_passes("128x128_group2", DeltaRuleCase{kFewPacked, kRealHeads});
  cases.add("128x128_group2_state", DeltaRuleCase{{{35}}, kRealHeads, /*state=*/true});
  cases.add_both_passes("24x40_group3_tiled_packed", DeltaRuleCase{kPacked, small_heads(2, 3, kTiled)});
  cases.add_both_passes("24x40_group5_one_token", DeltaRuleCase{{{1}}, small_heads(2, 5, kGrouped)});
  cases.add_both_passes("24x40_group1_37_heads", DeltaRuleCase{{{6}}, small_heads(37, 1, kGrouped)});
  cases.add("24x40_group4_state", DeltaRuleCase{{{70}}, small_heads(2, 4, kGrouped), /*state=*/true});
}

// Two key heads show the order.
ops::DeltaHeads heads_like(ops::DeltaHeads heads) {
  return {2, 2 * heads.group(), heads.key_size, heads.value_size, heads.order};
}

std::string heads_name(const ops::DeltaHeads& heads) {
  return joined(heads.group(), heads.key_size, heads.value_size, heads.order);
}

void add_like(Cases& cases, const ops::DeltaRule& op) {
  cases.add(heads_name(op.heads) + (op.state ? "_state" : ""),
            DeltaRuleCase{kFewPacked, heads_like(op.heads), as_field(op.state)});
}

void add_like(Cases& cases, const ops::DeltaRuleBackward& op) {
  cases.add(heads_name(op.forward.heads),
            DeltaRuleCase{.pieces = kFewPacked, .heads = heads_like(op.forward.heads), .backward = true});
}

// A result passes through up to five roundings of factors: S, the errors, T, U and P. The rule shrinks old
// errors as it does old values, so they do not grow with the sequence.
double delta_error(const ErrorModel& m) { return 8 * m.act_rounding + kSigmoidError; }

void add_errors(ErrorModel& m, const ops::DeltaRule& /*op*/) { add_to_each_result(m, delta_error(m)); }

void add_errors(ErrorModel& m, const ops::DeltaRuleBackward& op) {
  const int64_t width = op.forward.heads.key_width();
  add_of_largest(m, "grad_qkv", delta_error(m), 0, width);
  add_of_largest(m, "grad_qkv", delta_error(m), width, 2 * width);
  add_of_largest(m, "grad_qkv", delta_error(m), 2 * width);
  for (const char* name : {"grad_b", "grad_a"}) add_of_largest(m, name, delta_error(m));
}

// The heads differ in size, and the smallest are near the root of epsilon.
struct GatedNormCase {
  int64_t rows, heads, head_size;
  bool backward = false;

  ops::Op make(CaseTensors& t) const {
    const int64_t width = heads * head_size;
    const Tensor x = t.filled(t.act(), rows, width, [&](int64_t row, int64_t col) {
      return t.random().symmetric(1) / static_cast<float>(1 + 3 * ((row + col / head_size) % 3));
    });
    ops::GatedNorm op{x, t.input(rows, width, 4), t.input(kF32, 1, head_size, 2),
                      backward ? Tensor() : t.output(rows, width), 0.01F};
    if (!backward) return op;
    return ops::GatedNormBackward{op, t.input(rows, width), t.output(rows, width), t.output(rows, width)};
  }
};

void add_cases(CasesOf<ops::GatedNorm>& cases) {
  cases.add_both_passes("7x3x128", GatedNormCase{7, 3, 128});
  cases.add_both_passes("5x5x40", GatedNormCase{5, 5, 40});
}

void add_like(Cases& cases, const ops::GatedNorm& op) { cases.make<GatedNormCase>(7, 3, op.weight.cols); }
void add_like(Cases& cases, const ops::GatedNormBackward& op) {
  cases.make<GatedNormCase>(7, 3, op.forward.weight.cols, true);
}

void add_errors(ErrorModel& m, const ops::GatedNorm& /*op*/) { add_to_each_result(m, kSigmoidError); }
void add_errors(ErrorModel& m, const ops::GatedNormBackward& /*op*/) { add_to_each_result(m, kSigmoidError); }

struct DeltaNetStepCase {
  Pieces pieces;
  ops::DeltaHeads heads;
  int64_t taps = 4;

  ops::Op make(CaseTensors& t) const {
    const ops::CausalConv conv =
        CausalConvCase{.pieces = pieces, .channels = heads.qkv_width(), .taps = taps, .state = true}.inputs(
            t);
    const int64_t tokens = conv.x.rows;
    return ops::DeltaNetStep{conv,
                             delta_gates(t, tokens, heads.value_heads),
                             t.input(kF32, conv.state.rows, heads.state_width(), 0.25F),
                             t.input(tokens, heads.value_width(), 4),
                             t.input(kF32, 1, heads.value_size, 2),
                             t.output(tokens, heads.value_width()),
                             heads,
                             1e-3F};
  }
};

void add_cases(CasesOf<ops::DeltaNetStep>& cases) {
  cases.add("128x128_group2", DeltaNetStepCase{kFewInPass, kRealHeads});
  cases.add("24x40_group3_tiled", DeltaNetStepCase{kInPass, small_heads(2, 3, ops::HeadOrder::kTiled)});
  cases.add("8x8_group8", DeltaNetStepCase{kFewInPass, {2, 16, 8, 8}});
}

void add_like(Cases& cases, const ops::DeltaNetStep& op) {
  cases.add(fmt::format("{}_{}", heads_name(op.heads), op.conv.taps()),
            DeltaNetStepCase{kFewInPass, heads_like(op.heads), op.conv.taps()});
}

// The convolution's errors pass through the rule and two norms.
void add_errors(ErrorModel& m, const ops::DeltaNetStep& /*op*/) { add_to_each_result(m, 5 * kSigmoidError); }

}  // namespace

TEMPER_RECURRENT_OPS(TEMPER_DEFINE_CHECKS)

}  // namespace temper::cases
