#include <numeric>

#include "backend/reference/loops.h"

namespace temper::reference {
namespace {

int64_t sampled(const std::vector<double>& logits, const std::vector<double>& settings) {
  if (!std::ranges::all_of(logits, [](double logit) { return std::isfinite(logit); })) return -1;
  std::vector<int64_t> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int64_t a, int64_t b) { return logits[a] > logits[b]; });
  if (settings[ops::kTemperature] == 0) return order[0];

  const auto weight = [&](int64_t i) {
    return std::exp((logits[order[i]] - logits[order[0]]) / settings[ops::kTemperature]);
  };
  int64_t kept = std::ssize(order);
  if (settings[ops::kTopK] > 0) kept = std::min(kept, static_cast<int64_t>(settings[ops::kTopK]));
  const double wanted = settings[ops::kTopP] * sum(kept, weight);
  int64_t fewest = 1;
  for (double held = weight(0); fewest < kept && held < wanted; ++fewest) held += weight(fewest);
  kept = fewest;
  while (kept > 1 && weight(kept - 1) < settings[ops::kMinP]) --kept;

  const double mark = settings[ops::kUniform] * sum(kept, weight);
  int64_t choice = 0;
  for (double running = weight(0); choice < kept - 1 && running <= mark;) running += weight(++choice);
  return order[choice];
}

}  // namespace

void run_op(const ops::Project& op) {
  const int64_t rows = op.x.rows, in = op.x.cols;
  const Tensor h = op.norm_weight ? temporary(op.x.type, rows, in) : op.x;
  if (op.norm_weight)
    run_op(ops::RmsNorm{.x = op.x, .weight = op.norm_weight, .out = h, .epsilon = op.epsilon});
  std::vector<std::vector<double>> y(rows);
  int64_t t_col = 0;
  for (size_t p = 0; p < op.weights.size(); ++p) {
    const Tensor w = dense(op.weights[p], DType::kF32), &b = op.lora_b[p];
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t j = 0; j < w.rows; ++j) {
        y[r].push_back(
            sum(in, [&](int64_t k) { return get(h, r, k) * get(w, j, k); }) +
            op.lora_scale *
                sum(b.cols, [&](int64_t k) { return get(op.lora_down, r, t_col + k) * get(b, j, k); }) +
            (op.bias ? get(op.bias, 0, std::ssize(y[r])) : 0));
      }
    }
    t_col += b.cols;
  }
  assign(op.out, [&](int64_t r, int64_t c) {
    if (op.gate) return y[r][c] * gate_factor(*op.gate, y[r][c]) * y[r][op.out.cols + c];
    return y[r][c] + (op.addend ? get(op.addend, r, c) : 0);
  });
}

void run_op(const ops::StoreKeys& op) {
  const Tensor k = temporary(op.k.type, op.k.rows, op.k.cols);
  run_op(ops::Copy{op.k, k});
  for (const auto& [x, norm] : {std::pair{op.q, op.q_norm}, {k, op.k_norm}}) {
    if (norm) run_op(ops::HeadNorm{x, norm, x, op.epsilon});
    if (op.table) run_op(ops::Rope{x, op.table, op.positions, op.head_size});
  }
  for (int64_t r = 0; r < k.rows; ++r) {
    run_op(ops::Copy{k.slice_rows(r, 1), op.keys.slice_rows(integer(op.slots, r), 1)});
    run_op(ops::Copy{op.v.slice_rows(r, 1), op.values.slice_rows(integer(op.slots, r), 1)});
  }
}

// The reference's Attention takes ranges in any order.
void run_op(const ops::CachedAttention& op) {
  run_op(ops::Attention{.q = op.q,
                        .k = op.keys,
                        .v = op.values,
                        .key_begin = op.key_begin,
                        .key_end = op.key_end,
                        .out = op.out,
                        .log_sum_exp = temporary(DType::kF32, op.heads(), op.q.rows),
                        .head_size = op.head_size,
                        .scale = op.scale,
                        .soft_cap = op.soft_cap});
}

void run_op(const ops::LogitPenalty& op) {
  for (int64_t j = 0; j < op.ids.cols; ++j) {
    const double z = get(op.logits, 0, integer(op.ids, j)), divisor = get(op.divisors, 0, j);
    set(op.logits, 0, integer(op.ids, j), (z > 0 ? z / divisor : z * divisor) + get(op.shifts, 0, j));
  }
}

void run_op(const ops::Sample& op) {
  assign(op.tokens, [&](int64_t, int64_t r) {
    return sampled(factor(op.logits.slice_rows(r, 1), false), factor(op.settings.slice_rows(r, 1), false));
  });
}

}  // namespace temper::reference
