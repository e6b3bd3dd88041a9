#include <algorithm>
#include <cmath>
#include <limits>

#include "backend/cpu/rows.h"
#include "base/error.h"
#include "base/integers.h"

namespace temper::cpu {
namespace {

Range overlap(Range a, Range b) {
  const int64_t begin = std::clamp(a.begin, b.begin, b.end);
  return {begin, std::clamp(a.end, begin, b.end)};
}

// The keys that any of these queries sees.
template <class Op>
Range keys_of(const Op& op, Range queries) {
  return {integers(op.key_begin)[queries.begin], integers(op.key_end)[queries.end - 1]};
}

// Zeroes the part of a row of scores for `keys` that the query does not see, and returns the rest.
template <class Op>
std::pair<float*, int64_t> mask(const Op& op, float* row, int64_t query, Range keys) {
  const Range seen = overlap(keys_of(op, {query, query + 1}), keys);
  float* const first = row + (seen.begin - keys.begin);
  std::fill(row, first, 0.0F);
  std::fill(first + seen.size(), row + keys.size(), 0.0F);
  return {first, seen.size()};
}

void find_groups(const ops::Attention& op, std::vector<AttentionGroup>& groups) {
  groups.clear();
  Range before;
  for (int64_t query = 0; query < op.q.rows; ++query) {
    const Range keys = keys_of(op, {query, query + 1});
    if (keys.begin < before.begin || keys.end < before.end || keys.size() <= 0 || keys.end > op.k.rows) {
      fail(
          "attention: wanted ranges of the {} keys that are not empty and never move back, got [{}, {}) for "
          "query {}",
          op.k.rows, keys.begin, keys.end, query);
    }
    if (keys.begin >= before.end) groups.push_back({{query, query}, keys});
    groups.back().queries.end = query + 1;
    groups.back().keys.end = keys.end;
    before = keys;
  }
}

// Tiles lie on a grid that starts at their group's first query and key. Calls visit() for those steps of the
// grid over `whole` that reach into `wanted`, cut down to it.
template <class Visit>
void for_each_step(Range whole, int64_t step, Range wanted, const Visit& visit) {
  if (wanted.size() == 0) return;
  for (int64_t at = wanted.begin - (wanted.begin - whole.begin) % step; at < wanted.end; at += step) {
    visit(overlap({at, at + step}, wanted));
  }
}

void cut_into_strips(Context& context, Range AttentionGroup::* side, int64_t step) {
  context.strips.clear();
  for (const AttentionGroup& group : context.groups) {
    for_each_step(group.*side, step, group.*side,
                  [&](Range part) { context.strips.push_back({group, part}); });
  }
}

// One head of one op, on one thread.
class Head {
 public:
  Head(const ops::Attention& op, int64_t head, ThreadScratch& scratch)
      : op_(op), head_(head), kv_head_(head / (op.heads() / op.kv_heads())), scratch_(scratch) {}

  // Softmax is taken a tile at a time: what has been summed so far is rescaled whenever a row's maximum
  // grows.
  void forward(const AttentionGroup& group, Range queries) {
    std::array<float, kTileQueries> maxima, sums{};
    maxima.fill(std::numeric_limits<float>::lowest());
    const Matrix out = of_queries(op_.out, queries);
    bool started = false;
    for_each_step(group.keys, kTileKeys, keys_of(op_, queries), [&](Range keys) {
      const Matrix p = scores(queries, keys);
      for (int64_t i = 0; i < queries.size(); ++i) {
        const auto [row, count] = mask(op_, p.floats(i), queries.begin + i, keys);
        if (count == 0) continue;
        if (op_.soft_cap > 0) kernels_.soft_cap(row, op_.soft_cap, row, nullptr, count);
        const float maximum = std::max(maxima[i], kernels_.max(row, count));
        if (started && maximum > maxima[i]) {
          const float shrink = std::exp(maxima[i] - maximum);
          sums[i] *= shrink;
          kernels_.scale(out.floats(i), shrink, out.cols);
        }
        maxima[i] = maximum;
        sums[i] += kernels_.exp(row, maximum, row, count);
      }
      gemm({p, of_keys(op_.v, keys), out, 1, started}, scratch_.packed);
      started = true;
    });
    for (int64_t i = 0; i < queries.size(); ++i) {
      kernels_.scale(out.floats(i), 1 / sums[i], out.cols);
      *floats(op_.log_sum_exp, head_, queries.begin + i) = maxima[i] + std::log(sums[i]);
    }
  }

  struct Gradients {
    bool of_queries = false;
    bool of_keys = false;  // and of values
  };

  // Adds what the tiles within `queries` and `keys` contribute, a strip of queries after another.
  void backward(const ops::AttentionBackward& op, const AttentionGroup& group, Range queries, Range keys,
                Gradients wanted) {
    for_each_step(group.queries, kTileQueries, queries, [&](Range strip) {
      for_each_step(group.keys, kTileKeys, overlap(keys_of(op_, strip), keys),
                    [&](Range tile_keys) { backward_tile(op, strip, tile_keys, wanted); });
    });
  }

 private:
  void backward_tile(const ops::AttentionBackward& op, Range queries, Range keys, Gradients wanted) {
    const Matrix out = of_queries(op_.out, queries), grad_out = of_queries(op.grad_out, queries);
    const Matrix p = scores(queries, keys);
    const Matrix grad = Matrix::of(scratch_.score_grads.data(), p.rows, p.cols, p.row_step);
    gemm({grad_out, of_keys(op_.v, keys).transposed(), grad}, scratch_.packed);
    for (int64_t i = 0; i < queries.size(); ++i) {
      const auto [row, count] = mask(op_, p.floats(i), queries.begin + i, keys);
      std::array<float, kTileKeys> slopes;
      if (op_.soft_cap > 0) kernels_.soft_cap(row, op_.soft_cap, row, slopes.data(), count);
      kernels_.exp(row, *floats(op_.log_sum_exp, head_, queries.begin + i), row, count);
      // Weighted by p, the mean of grad_out . v is grad_out . out.
      const float mean = kernels_.dot(grad_out.floats(i), out.floats(i), out.cols);
      kernels_.softmax_backward(p.floats(i), mean, grad.floats(i), p.cols);
      float* const seen = grad.floats(i, row - p.floats(i));
      if (op_.soft_cap > 0) kernels_.multiply(seen, slopes.data(), seen, count);
    }
    const auto add = [&](const Matrix& a, const Matrix& b, const Matrix& to, float scale) {
      gemm({a, b, to, scale, /*accumulate=*/true}, scratch_.packed);
    };
    if (wanted.of_queries) add(grad, of_keys(op_.k, keys), of_queries(op.grad_q, queries), op_.scale);
    if (wanted.of_keys) {
      add(grad.transposed(), of_queries(op_.q, queries), of_keys(op.grad_k, keys), op_.scale);
      add(p.transposed(), grad_out, of_keys(op.grad_v, keys), 1);
    }
  }

  Matrix of_head(const Tensor& tensor, Range rows, int64_t head) const {
    return Matrix::of(tensor).slice(rows.begin, head * op_.head_size, rows.size(), op_.head_size);
  }
  Matrix of_queries(const Tensor& tensor, Range queries) const { return of_head(tensor, queries, head_); }
  Matrix of_keys(const Tensor& tensor, Range keys) const { return of_head(tensor, keys, kv_head_); }

  Matrix scores(Range queries, Range keys) {
    const Matrix tile = Matrix::of(scratch_.scores.data(), queries.size(), keys.size(), kTileStride);
    gemm({of_queries(op_.q, queries), of_keys(op_.k, keys).transposed(), tile, op_.scale}, scratch_.packed);
    return tile;
  }

  const ops::Attention& op_;
  int64_t head_;
  int64_t kv_head_;
  ThreadScratch& scratch_;
  const RowKernels& kernels_ = row_kernels();
};

// Calls visit(item, head, scratch) for every pair. The last items, which see the most keys, start first.
template <class Item, class Visit>
void for_each_head(Context& context, const std::vector<Item>& items, int64_t heads, const Visit& visit) {
  context.pool.for_each(std::ssize(items) * heads, [&](int64_t index, int thread) {
    visit(items[items.size() - 1 - index / heads], index % heads, context.scratch[thread]);
  });
}

// Whether tasks of one group and KV head each would keep the threads busy for long enough to beat the other
// division, which is even but multiplies seven times a tile instead of five.
bool groups_fill_threads(const ops::Attention& op, const Context& context) {
  double total = 0, largest = 0;
  for (const auto& [queries, keys] : context.groups) {
    const auto work = static_cast<double>(queries.size() * keys.size());
    total += work * static_cast<double>(op.kv_heads());
    largest = std::max(largest, work);
  }
  const double even_share = total / context.pool.size();
  return 5 * std::ceil(even_share / largest) * largest <= 7 * even_share || context.pool.size() == 1;
}

// Attention over a cache. A "line" is one head of one query. Lines that share keys are multiplied together,
// yet each has the bits that it would have alone: softmax takes its whole row of scores at once, and its
// values are summed in one chain, to which the keys that it does not see add zeros.

constexpr int64_t kMostLines = 16 * kGemmRows;
// Scores held at once, unless one line has more. Long ranges get fewer lines.
constexpr int64_t kMostScores = 1 << 19;

// Not a power of two, as for kTileStride.
int64_t score_stride(int64_t keys) { return round_up(keys, 32) + 16; }

int64_t lines_at_once(int64_t keys) {
  return std::clamp<int64_t>(kMostScores / score_stride(keys), 1, kMostLines);
}

// A group's queries follow each other in one sequence.
void find_cached_groups(const ops::CachedAttention& op, std::vector<AttentionGroup>& groups) {
  const int64_t most_queries = std::max<int64_t>(1, kMostLines * op.kv_heads() / op.heads());
  groups.clear();
  for (int64_t query = 0; query < op.q.rows; ++query) {
    const Range keys = keys_of(op, {query, query + 1});
    if (keys.begin < 0 || keys.size() <= 0 || keys.end > op.keys.rows) {
      fail("cached_attention: wanted a range of the {} keys that is not empty, got [{}, {}) for query {}",
           op.keys.rows, keys.begin, keys.end, query);
    }
    // Any run of a group's queries may be attended by itself, so neither bound may fall within it.
    const auto continues = [&](const AttentionGroup& group) {
      return group.queries.size() < most_queries && keys.begin >= keys_of(op, {query - 1, query}).begin &&
             keys.begin < group.keys.end && keys.end >= group.keys.end;
    };
    if (groups.empty() || !continues(groups.back())) groups.push_back({{query, query}, keys});
    groups.back().queries.end = query + 1;
    groups.back().keys.end = keys.end;
  }
}

// Lines are counted through the heads that share `kv_head`, and then through the op's queries.
void attend(const ops::CachedAttention& op, int64_t kv_head, Range lines, ThreadScratch& scratch) {
  const RowKernels& kernels = row_kernels();
  const int64_t size = op.head_size, sharers = op.heads() / op.kv_heads();
  const auto place = [&](const Tensor& tensor, int64_t i) {
    const int64_t line = lines.begin + i;
    return floats(tensor, line / sharers, (kv_head * sharers + line % sharers) * size);
  };
  const Range keys = keys_of(op, {lines.begin / sharers, ceil_div(lines.end, sharers)});
  const auto cached = [&](const Tensor& tensor) {
    return Matrix::of(tensor).slice(keys.begin, kv_head * size, keys.size(), size);
  };
  const Matrix heads = Matrix::of(scratch.values.data(), lines.size(), size, size);  // queries, then results
  const Matrix scores =
      Matrix::of(heads.floats(heads.rows), heads.rows, keys.size(), score_stride(keys.size()));

  for (int64_t i = 0; i < heads.rows; ++i) std::copy_n(place(op.q, i), size, heads.floats(i));
  gemm({heads, cached(op.keys).transposed(), scores, op.scale}, scratch.packed);
  std::array<float, kMostLines> sums;
  for (int64_t i = 0; i < heads.rows; ++i) {
    const auto [seen, count] = mask(op, scores.floats(i), (lines.begin + i) / sharers, keys);
    if (op.soft_cap > 0) kernels.soft_cap(seen, op.soft_cap, seen, nullptr, count);
    const float sink = op.sinks ? *floats(op.sinks, 0, kv_head * sharers + (lines.begin + i) % sharers)
                                : -std::numeric_limits<float>::infinity();
    const float maximum = std::max(kernels.max(seen, count), sink);
    sums[i] = kernels.exp(seen, maximum, seen, count) + std::exp(sink - maximum);
  }
  std::fill_n(heads.floats(0), heads.rows * size, 0.0F);
  gemm({.a = scores, .b = cached(op.values), .out = heads, .chained = true}, scratch.packed);
  for (int64_t i = 0; i < heads.rows; ++i) {
    kernels.scale(heads.floats(i), 1 / sums[i], size);
    std::copy_n(heads.floats(i), size, place(op.out, i));
  }
}

}  // namespace

void reserve_for(const ops::Attention& op, Context& context) {
  context.groups.reserve(op.q.rows);
  context.strips.reserve(op.q.rows + ceil_div(op.k.rows, kTileKeys));
}

void reserve_for(const ops::AttentionBackward& op, Context& context) { reserve_for(op.forward, context); }

void run(const ops::Attention& op, Context& context) {
  find_groups(op, context.groups);
  cut_into_strips(context, &AttentionGroup::queries, kTileQueries);
  for_each_head(context, context.strips, op.heads(),
                [&](const AttentionStrip& strip, int64_t head, ThreadScratch& scratch) {
                  Head(op, head, scratch).forward(strip.group, strip.part);
                });
}

// Both divisions add the same tiles in the same order, so the number of threads does not change the result.
void run(const ops::AttentionBackward& op, Context& context) {
  const ops::Attention& forward = op.forward;
  find_groups(forward, context.groups);
  for (const Tensor* grad : {&op.grad_q, &op.grad_k, &op.grad_v}) run(ops::Clear{*grad}, context);

  const int64_t sharers = forward.heads() / forward.kv_heads();
  const auto over_keys = [&](const AttentionGroup& group, Range keys, int64_t kv_head, ThreadScratch& scratch,
                             Head::Gradients wanted) {
    for (int64_t head = kv_head * sharers; head < (kv_head + 1) * sharers; ++head) {
      Head(forward, head, scratch).backward(op, group, group.queries, keys, wanted);
    }
  };
  if (groups_fill_threads(forward, context)) {
    return for_each_head(context, context.groups, forward.kv_heads(),
                         [&](const AttentionGroup& group, int64_t kv_head, ThreadScratch& scratch) {
                           over_keys(group, group.keys, kv_head, scratch,
                                     {.of_queries = true, .of_keys = true});
                         });
  }
  cut_into_strips(context, &AttentionGroup::keys, kTileKeys);
  std::reverse(context.strips.begin(), context.strips.end());  // the first keys are seen by the most queries
  for_each_head(context, context.strips, forward.kv_heads(),
                [&](const AttentionStrip& strip, int64_t kv_head, ThreadScratch& scratch) {
                  over_keys(strip.group, strip.part, kv_head, scratch, {.of_keys = true});
                });
  cut_into_strips(context, &AttentionGroup::queries, kTileQueries);
  for_each_head(context, context.strips, forward.heads(),
                [&](const AttentionStrip& strip, int64_t head, ThreadScratch& scratch) {
                  Head(forward, head, scratch)
                      .backward(op, strip.group, strip.part, strip.group.keys, {.of_queries = true});
                });
}

void run(const ops::AddSinks& op, Context& context) {
  for_each_row(context, op.out, [&](int64_t row) {
    for (int64_t head = 0; head < op.sinks.cols; ++head) {
      float& total = *floats(op.log_sum_exp, head, row);
      const float sink = *floats(op.sinks, 0, head);
      const float with_sink = std::max(total, sink) + std::log1p(std::exp(-std::abs(total - sink)));
      row_kernels().scale(floats(op.out, row, head * op.head_size()), 1 / (1 + std::exp(sink - total)),
                          op.head_size());
      total = with_sink;
    }
  });
}

void reserve_for(const ops::CachedAttention& op, Context& context) {
  const int64_t longest = score_stride(op.keys.rows);
  context.groups.reserve(op.q.rows);
  reserve_on_each_thread(
      context, kMostLines * op.head_size + std::max(longest, std::min(kMostScores, kMostLines * longest)));
}

void run(const ops::CachedAttention& op, Context& context) {
  find_cached_groups(op, context.groups);
  const int64_t kv_heads = op.kv_heads(), sharers = op.heads() / kv_heads;
  const int64_t pairs = std::ssize(context.groups) * kv_heads;
  const int64_t parts = std::clamp<int64_t>(context.pool.size() / pairs, 1, sharers);  // for idle threads
  context.pool.for_each(pairs * parts, [&](int64_t task, int thread) {
    const int64_t pair = pairs - 1 - task / parts, part = task % parts;  // the last queries see the most keys
    const auto& [queries, keys] = context.groups[pair / kv_heads];
    const int64_t first = queries.begin * sharers, count = queries.size() * sharers;
    const int64_t end = first + count * (part + 1) / parts, step = lines_at_once(keys.size());
    for (int64_t line = first + count * part / parts; line < end; line += step)
      attend(op, pair % kv_heads, {line, std::min(end, line + step)}, context.scratch[thread]);
  });
}

}  // namespace temper::cpu
