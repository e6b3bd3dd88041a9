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
