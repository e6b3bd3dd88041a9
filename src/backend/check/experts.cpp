#include "backend/check/routes.h"

namespace temper::cases {
namespace {

constexpr int64_t kCaseExperts = 4;
constexpr int64_t kCaseUsed = 2;

HostMatrix rows_of(const HostMatrix& matrix, int64_t first, int64_t count) {
  const auto start = matrix.values.begin() + first * matrix.cols;
  return {count, matrix.cols, {start, start + count * matrix.cols}};
}

HostMatrix expert_of(const HostMatrix& all, int64_t experts, int64_t expert) {
  return rows_of(all, expert * (all.rows / experts), all.rows / experts);
}

// Calls visit(expert, its first row, its rows of the wide input).
template <class Visit>
void for_each_expert(const ErrorModel& m, const ops::ExpertRows& rows, const HostMatrix& wide, Visit visit) {
  const HostMatrix& starts = m.before.at("starts");
  for (int64_t expert = 0; expert < rows.experts(); ++expert) {
    const auto first = static_cast<int64_t>(starts(0, expert)),
               end = static_cast<int64_t>(starts(0, expert + 1));
    HostMatrix own{end - first, wide.cols};
    for (int64_t row = first; row < end; ++row) {
      const int64_t source = rows.tokens ? static_cast<int64_t>(m.before.at("tokens")(0, row)) : row;
      std::ranges::copy(rows_of(wide, source, 1).values, std::back_inserter(own.values));
    }
    visit(expert, first, own);
  }
}

struct ExpertMatmulCase {
  ops::Layout layout;
  int64_t tokens, width, depth;
  DType stored = kBF16;
  int64_t rank = 0;
  bool gathers = false, bias = false, accumulate = false;
  int64_t extra_offset = 0;

  ops::Op make(CaseTensors& t) const {
    const CaseRoutes routes(t, tokens, kCaseExperts, kCaseUsed);
    const int64_t m = tokens * kCaseUsed;
    const bool nt = layout == kNT;
    ops::ExpertMatmul op{.layout = layout,
                         .rows = {t.integers(routes.starts), gathers ? t.integers(routes.tokens) : Tensor()},
                         .a = t.input(gathers ? tokens : m, depth),
                         .b = t.weight(stored, kCaseExperts * (nt ? width : depth), nt ? depth : width),
                         .bias = bias ? t.input(kF32, kCaseExperts, width, 4) : Tensor(),
                         .out = accumulate ? t.input(m, width, 4) : t.output(m, width),
                         .scale = 0.5F,
                         .accumulate = accumulate,
                         .extra_offset = extra_offset};
    if (rank == 0) return op;
    op.extra_a = t.input(m, rank);
    op.extra_b =
        nt ? t.input(kCaseExperts * (extra_offset + width), rank) : t.input(kCaseExperts * rank, width);
    return op;
  }
};

// Up to 64 tokens, the experts have few rows. With 150, the first has more than a block's.
void add_cases(CasesOf<ops::ExpertMatmul>& cases) {
  cases.add("nt_150x72x268_gathered_lora_bias",
            ExpertMatmulCase{kNT, 150, 72, 268, kBF16, 16, /*gathers=*/true, /*bias=*/true, false,
                             /*extra_offset=*/8});
  cases.add("nn_150x328x140_lora5", ExpertMatmulCase{kNN, 150, 328, 140, kBF16, 5});
  cases.add("nt_9x100x140_lora5", ExpertMatmulCase{kNT, 9, 100, 140, kBF16, 5});
  cases.add("nn_70x128x200_nf4_lora_accumulate",
            ExpertMatmulCase{kNN, 70, 128, 200, kNF4, 16, /*gathers=*/true, false, /*accumulate=*/true});
  cases.add("nt_70x16x200_thin_gathered", ExpertMatmulCase{kNT, 70, 16, 200, kBF16, 0, /*gathers=*/true});
  cases.add("nn_33x5x172_thin", ExpertMatmulCase{kNN, 33, 5, 172});
  cases.add("nt_33x40x288_mxfp4_bias",
            ExpertMatmulCase{kNT, 33, 40, 288, kMxfp4, 0, /*gathers=*/true, /*bias=*/true});
}

void add_like(Cases& cases, const ops::ExpertMatmul& op) {
  const bool nt = op.layout == kNT, thin = op.out.cols <= 64;
  const int64_t width = thin ? op.out.cols : nt ? 72 : aligned_like(op.b, 72);
  const int64_t depth = nt ? aligned_like(op.b, 200) : 200;
  for (const int64_t tokens : {9, 150}) {
    cases.make<ExpertMatmulCase>(op.layout, tokens, width, depth, op.b.type, op.extra_a.cols, op.rows.tokens,
                                 op.bias, op.accumulate);
  }
}

void add_errors(ErrorModel& m, const ops::ExpertMatmul& op) {
  const auto factor = [&](std::string_view name, int64_t expert) {
    const HostMatrix own = expert_of(m.before.at(name), op.rows.experts(), expert);
    return op.layout == kNT ? own : transposed(own);
  };
  HostMatrix& error = m.errors.at("out");
  for_each_expert(m, op.rows, m.before.at("a"), [&](int64_t expert, int64_t first, const HostMatrix& a) {
    const HostMatrix b = factor("b", expert), extra_b = op.extra_a ? factor("extra_b", expert) : HostMatrix();
    for (int64_t i = 0; i < a.rows; ++i) {
      for (int64_t j = 0; j < b.rows; ++j) {
        double size = dot(a, i, 0, b, j, 0, a.cols).magnitude + size_or(m, "bias", expert, j, 0);
        if (op.extra_a)
          size += dot(m.before.at("extra_a"), first + i, 0, extra_b, op.extra_offset + j, 0, extra_b.cols)
                      .magnitude;
        error(first + i, j) = sum_error(a.cols) * (abs(op.scale) * size +
                                                   (op.accumulate ? size_or(m, "out", first + i, j, 0) : 0));
      }
    }
  });
}

struct ExpertLoraCase {
  int64_t tokens, width, rank;
  bool gathers = false, of_b = false;

  ops::Op make(CaseTensors& t) const {
    const CaseRoutes routes(t, tokens, kCaseExperts, kCaseUsed);
    return ops::ExpertLoraGradient{
        {t.integers(routes.starts), gathers ? t.integers(routes.tokens) : Tensor()},
        t.input(tokens * (gathers ? 1 : kCaseUsed), width),
        t.input(tokens * kCaseUsed, rank),
        t.input(kF32, kCaseExperts * (of_b ? width : rank), of_b ? rank : width, 4),
        of_b};
  }
};

void add_cases(CasesOf<ops::ExpertLoraGradient>& cases) {
  cases.add("a_150x172_rank16_gathered", ExpertLoraCase{150, 172, 16, /*gathers=*/true});
  cases.add("b_33x70_rank21", ExpertLoraCase{33, 70, 21, false, /*of_b=*/true});
}

void add_like(Cases& cases, const ops::ExpertLoraGradient& op) {
  cases.make<ExpertLoraCase>(150, 172, std::min<int64_t>(op.thin.cols, 40), op.rows.tokens, op.of_b);
}

void add_errors(ErrorModel& m, const ops::ExpertLoraGradient& op) {
  HostMatrix& error = m.errors.at("grad");
  for_each_expert(m, op.rows, m.before.at("wide"),
                  [&](int64_t expert, int64_t first, const HostMatrix& rows) {
                    const HostMatrix wide = transposed(rows),
                                     thin = transposed(rows_of(m.before.at("thin"), first, rows.rows));
                    for (int64_t j = 0; j < thin.rows; ++j) {
                      for (int64_t col = 0; col < wide.rows; ++col) {
                        (op.of_b ? error(expert * wide.rows + col, j) : error(expert * thin.rows + j, col)) =
                            sum_error(rows.rows) * dot(wide, col, 0, thin, j, 0, rows.rows).magnitude;
                      }
                    }
                  });
  m.add_relative("grad", sum_error(op.thin.rows), m.before.at("grad"));
}

struct ExpertSwiGluCase {
  int64_t tokens, width, rank;
  ops::Activation activation = kSilu;

  ops::Op make(CaseTensors& t) const {
    const CaseRoutes routes(t, tokens, kCaseExperts, kCaseUsed);
    const int64_t m = tokens * kCaseUsed;
    return ops::ExpertSwiGluBackward{t.input(m, 2 * width, 9),
                                     t.input(m, width),
                                     rank > 0 ? t.input(m, rank) : Tensor(),
                                     routes.by_token(t, routes.rows),
                                     t.input(kF32, tokens, kCaseUsed),
                                     t.output(kF32, tokens, kCaseUsed),
                                     activation};
  }
};

void add_cases(CasesOf<ops::ExpertSwiGluBackward>& cases) {
  cases.add("9x584_rank5", ExpertSwiGluCase{9, 584, 5});
  cases.add("5x72_clamped", ExpertSwiGluCase{5, 72, 0, kClampedSilu});
}

void add_like(Cases& cases, const ops::ExpertSwiGluBackward& op) {
  cases.make<ExpertSwiGluCase>(9, 584, op.lora_down.cols, op.activation);
}

// No weight of a case is above 1.
void add_errors(ErrorModel& m, const ops::ExpertSwiGluBackward& op) {
  const HostMatrix &gate_up = m.before.at("gate_up"), &grad = m.before.at("hidden");
  const int64_t width = grad.cols;
  for (int64_t route = 0; route < grad.rows; ++route) {
    const int64_t token = route / op.rows.cols, choice = route % op.rows.cols;
    const auto row = static_cast<int64_t>(m.before.at("rows")(token, choice));
    for (int64_t col = 0; col < width; ++col) {
      const Activated gate = activated(op.activation, gate_up(row, col));
      const double up = abs(gated_factor(op.activation, gate_up(row, width + col))), d = abs(grad(row, col));
      m.errors.at("hidden")(row, col) = 2 * gate.error * up;
      m.errors.at("gate_up")(row, col) = 2 * gate.slope_error * up * d;
      m.errors.at("gate_up")(row, width + col) = 2 * gate.error * d;
      m.errors.at("grad_weights")(token, choice) +=
          (gate.error + sum_error(width) * abs(gate.value)) * up * d;
    }
  }
}

struct ExpertProjectCase {
  int64_t tokens, in, out;
  DType first, second = kI32;  // kI32 for one weight
  bool by_route = false, norm = false, bias = false;
  int64_t rank = 0;
  std::optional<ops::Activation> gate;

  ops::Op make(CaseTensors& t) const {
    const CaseRoutes routes(t, tokens, kCaseExperts, kCaseUsed);
    const int64_t m = tokens * kCaseUsed, outputs = gate ? 2 * out : out;
    const float size = 8 / std::sqrt(static_cast<float>(in));
    const bool halves = second != kI32;
    return ops::ExpertProject{.x = t.input(by_route ? m : tokens, in, norm ? 1 : size),
                              .norm_weight = norm ? t.input(kF32, 1, in, size / 2) : Tensor(),
                              .choices = routes.by_token(t, routes.choices),
                              .weights = {t.weight(first, kCaseExperts * (halves ? out : outputs), in),
                                          halves ? t.weight(second, kCaseExperts * out, in) : Tensor()},
                              .lora_down = rank > 0 ? t.input(m, rank) : Tensor(),
                              .lora_b = rank > 0 ? t.input(kCaseExperts * outputs, rank) : Tensor(),
                              .bias = bias ? t.input(kF32, kCaseExperts, outputs) : Tensor(),
                              .out = t.output(m, out),
                              .experts = kCaseExperts,
                              .epsilon = 0.05F,
                              .lora_scale = 0.5F,
                              .gate = gate};
  }
};

void add_cases(CasesOf<ops::ExpertProject>& cases) {
  cases.add(
      "3x172_bf16_by_route_lora",
      ExpertProjectCase{.tokens = 3, .in = 172, .out = 35, .first = kBF16, .by_route = true, .rank = 8});
  cases.add("2x72_bf16_norm_clamped_lora_bias",
            ExpertProjectCase{2, 72, 21, kBF16, kI32, false, true, true, 16, kClampedSilu});
  cases.add("1x512_q4_k_halves_norm_silu_lora",
            ExpertProjectCase{1, 512, 24, kQ4K, kQ4K, false, true, false, 8, kSilu});
}

void add_like(Cases& cases, const ops::ExpertProject& op) {
  const ExpertProjectCase each{2,
                               op.x.cols,
                               std::min<int64_t>(op.out.cols, 24),
                               op.weights[0].type,
                               op.weights[1] ? op.weights[1].type : kI32,
                               op.routes_of_input() == 1,
                               static_cast<bool>(op.norm_weight),
                               static_cast<bool>(op.bias),
                               op.lora_down.cols,
                               op.gate};
  cases.add(joined(each.in, each.out, each.first, each.second, each.by_route, each.norm, each.bias, each.rank,
                   op.gate ? 1 + static_cast<int>(*op.gate) : 0),
            each);
}

// Each route may lose what a Project of one row may.
void add_errors(ErrorModel& m, const ops::ExpertProject& op) {
  constexpr std::array kWeights{"weights[0]", "weights[1]"}, kLoras{"lora_b[0]", "lora_b[1]"};
  const ops::Project one{.x = op.x.slice_rows(0, 1),
                         .norm_weight = op.norm_weight,
                         .weights = {op.weights[0], op.weights[1]},
                         .lora_b = {op.lora_b, op.weights[1] ? op.lora_b : Tensor()},
                         .bias = op.bias,
                         .out = op.out,
                         .epsilon = op.epsilon,
                         .lora_scale = op.lora_scale,
                         .gate = op.gate};
  for (int64_t route = 0; route < op.out.rows; ++route) {
    const auto expert = static_cast<int64_t>(m.before.at("choices").values[route]);
    OperandValues before{{"x", rows_of(m.before.at("x"), route / op.routes_of_input(), 1)}};
    if (op.norm_weight) before["norm_weight"] = m.before.at("norm_weight");
    if (op.bias) before["bias"] = rows_of(m.before.at("bias"), expert, 1);
    for (int64_t p = 0; p < 2 && op.weights[p]; ++p) {
      const int64_t rows =
          (before[kWeights[p]] = expert_of(m.before.at(kWeights[p]), op.experts, expert)).rows;
      if (!op.lora_b) continue;
      before[kLoras[p]] = rows_of(m.before.at("lora_b"), expert * op.outputs() + p * rows, rows);
      HostMatrix& down = before["lora_down"];
      std::ranges::copy(rows_of(m.before.at("lora_down"), route, 1).values, std::back_inserter(down.values));
      down = {1, std::ssize(down.values), down.values};
    }
    OperandValues errors{{"out", rows_of(m.errors.at("out"), route, 1)}};
    ErrorModel of_route{m.act_rounding, before, m.wanted, errors};
    checks_of(one).add_errors(of_route, one);
    std::ranges::copy(errors.at("out").values, &m.errors.at("out")(route, 0));
  }
}

}  // namespace

TEMPER_EXPERTS_OPS(TEMPER_DEFINE_CHECKS)

}  // namespace temper::cases
