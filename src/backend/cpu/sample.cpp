#include <algorithm>

#include "backend/cpu/rows.h"

namespace temper::cpu {
namespace {

// The likeliest tokens.
struct Prefix {
  int64_t count = 0;
  double weight = 0;
};

// A row's tokens from the likeliest down. Sorting them all would take a good part of a token's time, so they
// are dealt into buckets by weight, and a bucket is sorted only when a prefix ends in it.
class Ranking {
 public:
  Ranking(const float* logits, int64_t count, float largest, float temperature, ThreadScratch& scratch)
      : logits_(logits), weights_(scratch.values.data()), order_(scratch.ids.data()) {
    int32_t* const bucket_of = order_ + count;
    for (int64_t id = 0; id < count; ++id) {
      weights_[id] = std::max((logits[id] - largest) / temperature, -kRange);
      bucket_of[id] = static_cast<int32_t>(-weights_[id] * kBucketsPerUnit);
    }
    row_kernels().exp(weights_, 0, weights_, count);
    for (int64_t id = 0; id < count; ++id) {
      ++before_[bucket_of[id] + 1].count;
      before_[bucket_of[id] + 1].weight += weights_[id];
    }
    std::array<int64_t, kBuckets> next;
    for (int64_t bucket = 0; bucket < kBuckets; ++bucket) {
      next[bucket] = before_[bucket].count;
      before_[bucket + 1].count += before_[bucket].count;
      before_[bucket + 1].weight += before_[bucket].weight;
    }
    for (int32_t id = 0; id < count; ++id) order_[next[bucket_of[id]]++] = id;
  }

  Prefix all() const { return before_.back(); }

  Prefix weighing_at_least(float least) const {
    Prefix prefix;
    for (int64_t id = 0; id < all().count; ++id) {
      if (weights_[id] >= least) prefix = {prefix.count + 1, prefix.weight + weights_[id]};
    }
    return prefix;
  }

  // The shortest that is enough, with one token at least; or all. Every longer one must be enough too.
  template <class IsEnough>
  Prefix shortest(const IsEnough& is_enough) {
    const auto end = std::find_if(before_.begin() + 1, before_.end(), [&](const Prefix& prefix) {
      return prefix.count == all().count || is_enough(prefix);
    });
    Prefix prefix = end[-1];
    std::sort(order_ + prefix.count, order_ + end->count, [&](int32_t a, int32_t b) {
      return logits_[a] != logits_[b] ? logits_[a] > logits_[b] : a < b;
    });
    do {
      prefix.weight += weights_[order_[prefix.count++]];
    } while (prefix.count < end->count && !is_enough(prefix));
    return prefix;
  }

  int32_t last_of(const Prefix& found_by_shortest) const { return order_[found_by_shortest.count - 1]; }

 private:
  static constexpr float kRange = 88;  // of the logarithms of weights above zero
  static constexpr int64_t kBucketsPerUnit = 16;
  static constexpr int64_t kBuckets = static_cast<int64_t>(kRange) * kBucketsPerUnit + 1;

  const float* logits_;
  float* weights_;
  int32_t* order_;
  std::array<Prefix, kBuckets + 1> before_{};  // each bucket
};

int32_t choose_token(const float* logits, int64_t count, const float* settings, ThreadScratch& scratch) {
  const RowKernels& kernels = row_kernels();
  if (!kernels.all_finite(logits, count)) return -1;
  const float largest = kernels.max(logits, count);
  if (!(settings[ops::kTemperature] > 0))
    return static_cast<int32_t>(std::find(logits, logits + count, largest) - logits);

  Ranking ranking(logits, count, largest, settings[ops::kTemperature], scratch);
  Prefix kept = ranking.all();
  const auto keep = [&](const Prefix& prefix) {
    if (prefix.count < kept.count) kept = prefix;
  };
  if (const double top_k = settings[ops::kTopK]; top_k > 0)
    keep(ranking.shortest([&](const Prefix& p) { return static_cast<double>(p.count) >= top_k; }));
  if (const double top_p = settings[ops::kTopP]; top_p < 1)
    keep(ranking.shortest([&](const Prefix& p) { return p.weight >= top_p * kept.weight; }));
  if (settings[ops::kMinP] > 0) keep(ranking.weighing_at_least(settings[ops::kMinP]));
  const double mark = settings[ops::kUniform] * kept.weight;
  return ranking.last_of(
      ranking.shortest([&](const Prefix& p) { return p.weight > mark || p.count >= kept.count; }));
}

}  // namespace

void run(const ops::LogitPenalty& op, Context& /*context*/) {
  const int32_t* const ids = checked_indices("penalize: ids", op.ids, op.logits.cols);
  for (int64_t j = 0; j < op.ids.cols; ++j) {
    float& logit = *floats(op.logits, 0, ids[j]);
    const float divisor = *floats(op.divisors, 0, j);
    logit = (logit > 0 ? logit / divisor : logit * divisor) + *floats(op.shifts, 0, j);
  }
}

void reserve_for(const ops::Sample& op, Context& context) {
  reserve_on_each_thread(context, op.logits.cols, 2 * op.logits.cols);
}

void run(const ops::Sample& op, Context& context) {
  auto* const tokens = reinterpret_cast<int32_t*>(Matrix::of(op.tokens).data);
  context.pool.for_each(op.logits.rows, [&](int64_t row, int thread) {
    tokens[row] = choose_token(floats(op.logits, row), op.logits.cols, floats(op.settings, row),
                               context.scratch[thread]);
  });
}

}  // namespace temper::cpu
