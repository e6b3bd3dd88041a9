#include "backend/check/family.h"
#include "quant/affine.h"
#include "quant/type_choices.h"

namespace temper::cases {
namespace {

// Even rows lose nothing when rounded to 8 bits, which leaves a backend no room for a wrong bit of a weight.
// Odd rows differ in size from one block of 32 to the next.
Tensor projected_input(CaseTensors& t, int64_t rows, int64_t in, float size) {
  return t.filled(t.act(), rows, in, [&](int64_t row, int64_t col) {
    if (row % 2 == 1) return t.random().symmetric(size * static_cast<float>(1 + col / 32 * 3 % 5) / 4);
    const int64_t code = col % 32 == 0 ? 127 - 254 * t.random().below(2) : t.random().below(255) - 127;
    return std::ldexp(size * static_cast<float>(code), -7 - static_cast<int>((row / 2 + col / 256) % 2));
  });
}

struct ProjectCase {
  struct Weight {
    DType stored;
    int64_t out;
    int64_t rank = 0;
  };

  int64_t rows, in;
  std::vector<Weight> weights;
  bool norm = false, bias = false, addend = false, f32 = false;
  std::optional<ops::Activation> gate;

  ops::Op make(CaseTensors& t) const {
    // A power of two that leaves the results a few units in size, where gates bend and biases show.
    const float size = std::ldexp(8.0F, -static_cast<int>(std::log2(in) / 2));
    ops::Project op{.x = projected_input(t, rows, in, norm ? 1 : size),
                    .norm_weight = norm ? t.input(kF32, 1, in, size / 2) : Tensor(),
                    .epsilon = 0.05F,
                    .lora_scale = 0.5F,
                    .gate = gate};
    int64_t outs = 0, ranks = 0;
    for (size_t p = 0; p < weights.size(); ++p) {
      const auto [stored, out, rank] = weights[p];
      op.weights.at(p) = t.weight(stored, out, in);
      if (rank > 0) op.lora_b.at(p) = t.input(out, rank);
      outs += out;
      ranks += rank;
    }
    if (ranks > 0) op.lora_down = t.input(rows, ranks);
    if (bias) op.bias = t.input(kF32, 1, outs);
    if (addend) op.addend = t.input(rows, outs, 4);
    op.out = t.output(f32 ? kF32 : t.act(), rows, gate ? outs / 2 : outs);
    return op;
  }
};

void add_cases(CasesOf<ops::Project>& cases) {
  std::vector<DType> without_case = types_where(is_quantized);
  const auto project = [&](std::string_view name, const ProjectCase& description) {
    cases.add(fmt::format("{}x{}_{}", description.rows, description.in, name), description);
    for (const auto& weight : description.weights) std::erase(without_case, weight.stored);
  };
  project("bf16_norm_lora_bias", {.rows = 1,
                                  .in = 576,
                                  .weights = {{kBF16, 70, 16}, {kBF16, 24}, {kBF16, 25, 8}},
                                  .norm = true,
                                  .bias = true});
  project("f16_addend", {.rows = 8, .in = 333, .weights = {{kF16, 131, 48}}, .addend = true});
  project("f32_gelu_bias", {.rows = 3, .in = 7, .weights = {{kF32, 66, 8}}, .bias = true, .gate = kGelu});
  project("nf4_silu_lora",
          {.rows = 2, .in = 320, .weights = {{kNF4, 70, 16}, {kNF4, 70, 16}}, .gate = kSilu});
  project(
      "nf4_single_int8_fp8_norm",
      {.rows = 3, .in = 173, .weights = {{kNF4Single, 33}, {kInt8, 31, 8}, {DType::kFp8, 17}}, .norm = true});
  project("q4_k_q6_k_norm",
          {.rows = 1, .in = 1280, .weights = {{kQ4K, 64}, {kQ4K, 16}, {kQ6K, 17}}, .norm = true});
  project("q4_k_gelu_tanh", {.rows = 8, .in = 512, .weights = {{kQ4K, 37}, {kQ4K, 37}}, .gate = kGeluTanh});
  project("q6_k_to_f32", {.rows = 2, .in = 768, .weights = {{kQ6K, 515}}, .f32 = true});
  project("q5_k_addend", {.rows = 1, .in = 4352, .weights = {{kQ5K, 35, 16}}, .addend = true});
  project("q4_0_q5_0_q8_0_bias",
          {.rows = 3, .in = 352, .weights = {{kQ40, 40}, {kQ50, 33, 8}, {kQ80, 31}}, .bias = true});
  const DType mlx4 = mlx_type_for({4, 64, kBF16}).value();
  project("mxfp4_fp8_q5_1_norm", {.rows = 1,
                                  .in = 1184,
                                  .weights = {{DType::kMxfp4, 35}, {DType::kFp8, 70, 8}, {DType::kQ51, 19}},
                                  .norm = true});
  cases.add("2x320_mxfp4_mlx4_silu",
            ProjectCase{.rows = 2, .in = 320, .weights = {{DType::kMxfp4, 35}, {mlx4, 35}}, .gate = kSilu});
  // The other types share cases in threes, and so kernels, by turns for one token and for several. MLX's
  // come last in the table, by bits, so from that end their threes recur and take only two kernels.
  for (int rows = 3; !without_case.empty(); rows = 4 - rows) {
    ProjectCase three{.rows = rows, .in = 768};
    std::string name;
    for (auto type = without_case.rbegin(); type != without_case.rend() && three.weights.size() < 3; ++type) {
      three.weights.push_back({*type, 19});
      name += fmt::format("{}{}", name.empty() ? "" : "_", name_of(*type));
    }
    project(name, three);
  }
}

// Few outputs make the case small enough, so the rows and the input's width are the op's own.
void add_like(Cases& cases, const ops::Project& op) {
  ProjectCase each{.rows = op.x.rows,
                   .in = op.x.cols,
                   .norm = static_cast<bool>(op.norm_weight),
                   .bias = static_cast<bool>(op.bias),
                   .addend = static_cast<bool>(op.addend),
                   .f32 = is_f32(op.out),
                   .gate = op.gate};
  std::string title = joined(each.rows, each.in, each.norm, each.bias, each.addend, each.f32,
                             op.gate ? 1 + static_cast<int>(*op.gate) : 0);
  for (size_t p = 0; p < op.weights.size() && op.weights[p]; ++p) {
    const Tensor& weight = op.weights[p];
    const int64_t out = std::min(weight.rows, 32 + weight.rows % 32);
    each.weights.push_back({weight.type, out, op.lora_b[p].cols});
    title += fmt::format("_{}_{}_{}", name_of(weight.type), out, op.lora_b[p].cols);
  }
  cases.add(title, each);
}

// Project's h.
Inexact projected_values(const ErrorModel& m, const ops::Project& op) {
  const HostMatrix& x = m.before.at("x");
  Inexact h{x, {x.rows, x.cols, std::vector<double>(x.values.size())}};
  for (int64_t row = 0; op.norm_weight && row < x.rows; ++row) {
    const HostMatrix& weight = m.before.at("norm_weight");
    const double root =
        std::sqrt(dot(x, row, 0, x, row, 0, x.cols).value / static_cast<double>(x.cols) + op.epsilon);
    for (int64_t col = 0; col < x.cols; ++col) {
      h.value(row, col) *= weight(0, col) / root;
      h.error(row, col) = (m.act_rounding + sum_error(x.cols)) * abs(h.value(row, col));
    }
  }
  return h;
}

// How far `count` values may move when rounded to multiples of a 127th of the largest. That step may itself
// be kept in 16 bits. Values that are already multiples of a power of two in this way stay as they are.
double eight_bit_error(const double* values, int64_t count) {
  double step = 0;
  for (int64_t i = 0; i < count; ++i) step = std::max(step, abs(values[i]) / 127);
  int exponent = 0;
  const bool exact = std::frexp(step, &exponent) == 0.5 &&
                     std::all_of(values, values + count, [&](double x) { return std::fmod(x, step) == 0; });
  return exact ? 0 : step * (0.5 + 127 * 0x1p-11);
}

// h as a quantised weight may see it. The weight's own values may or may not be rounded to act.
Inexact coarsened(const ErrorModel& m, Inexact h) {
  const int64_t cols = h.value.cols;
  for (int64_t row = 0; row < h.value.rows; ++row) {
    const auto of_block = [&](int64_t first, int64_t size) {
      return eight_bit_error(&h.value(row, first), std::min(size, cols - first));
    };
    for (int64_t first = 0; first < cols; first += 32) {
      const double error = std::max(of_block(first, 32), of_block(first / 256 * 256, 256));
      for (int64_t col = first; col < std::min(first + 32, cols); ++col)
        h.error(row, col) += error + m.act_rounding * abs(h.value(row, col));
    }
  }
  return h;
}

// Project's y.
Inexact projections(const ErrorModel& m, const ops::Project& op) {
  const Inexact h = projected_values(m, op), coarse = coarsened(m, h);
  const int64_t rows = op.x.rows, in = op.x.cols, outs = op.out.cols * (op.gate ? 2 : 1);
  const HostMatrix zeros{rows, outs, std::vector<double>(rows * outs)};
  Inexact y{zeros, zeros};
  int64_t first = 0, down_col = 0;
  for (size_t p = 0; p < op.weights.size() && op.weights[p]; ++p) {
    const HostMatrix& w = m.before.at("weights[" + std::to_string(p) + "]");
    const HostMatrix* const b = op.lora_b[p] ? &m.before.at("lora_b[" + std::to_string(p) + "]") : nullptr;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t j = 0; j < w.rows; ++j) {
        const Dot product = dot(h.value, row, 0, w, j, 0, in);
        const Dot lora =
            b != nullptr ? dot(m.before.at("lora_down"), row, down_col, *b, j, 0, b->cols) : Dot();
        const double bias = op.bias ? m.before.at("bias")(0, first + j) : 0;
        y.value(row, first + j) = product.value + op.lora_scale * lora.value + bias;
        // Twice the sum's error again: the norm's root is common to all terms, and a block's offset may be
        // summed apart from its codes.
        y.error(row, first + j) =
            product_error(is_quantized(op.weights[p].type) ? coarse : h, row, w, j) +
            sum_error(in) * (2 * product.magnitude + abs(op.lora_scale) * lora.magnitude + abs(bias));
      }
    }
    first += w.rows;
    down_col += op.lora_b[p].cols;
  }
  return y;
}

void add_errors(ErrorModel& m, const ops::Project& op) {
  Inexact y = projections(m, op);
  if (!op.gate) {
    m.errors.at("out") = y.error;
    if (op.addend) m.add_relative("out", sum_error(op.x.cols), m.before.at("addend"));
    return;
  }
  y = m.once_rounded(y.value, y.error);
  m.add("out", [&](int64_t row, int64_t col) {
    const double gate = y.value(row, col), moved = y.error(row, col);
    const auto at = [&](double x) { return activated(*op.gate, x).value; };
    // No activation's second derivative reaches 1, which bounds what lies between the two ends.
    const double of_gate = std::max(abs(at(gate - moved) - at(gate)), abs(at(gate + moved) - at(gate))) +
                           moved * moved / 8 + activated(*op.gate, gate).error;
    const double up = gated_factor(*op.gate, y.value(row, op.out.cols + col)),
                 of_up = y.error(row, op.out.cols + col);
    return of_gate * (abs(up) + of_up) + abs(at(gate)) * of_up;
  });
}

}  // namespace

TEMPER_PROJECT_OPS(TEMPER_DEFINE_CHECKS)

}  // namespace temper::cases
