#include <algorithm>

#include "backend/cpu/rows.h"
#include "base/error.h"
#include "base/integers.h"

// Attention over a cache. A "line" is one head of one query. Lines that share keys are multiplied together,
// yet each has the bits that it would have alone: softmax takes its whole row of scores at once, and its
// values are summed in one chain, to which the keys that it does not see add zeros.
namespace temper::cpu {
namespace {

constexpr int64_t kMostLines = 16 * kGemmRows;
// Scores held at once, unless one line has more. Long ranges get fewer lines.
constexpr int64_t kMostScores = 1 << 19;

// Not a power of two, as for kTileStride.
int64_t score_stride(int64_t keys) { return round_up(keys, 32) + 16; }

int64_t lines_at_once(int64_t keys) {
  return std::clamp<int64_t>(kMostScores / score_stride(keys), 1, kMostLines);
}

Range range_of(const ops::CachedAttention& op, int64_t query) {
  return {integers(op.key_begin)[query], integers(op.key_end)[query]};
}

// A group's queries follow each other in one sequence.
void find_cached_groups(const ops::CachedAttention& op, std::vector<AttentionGroup>& groups) {
  const int64_t most_queries = std::max<int64_t>(1, kMostLines * op.kv_heads() / op.heads());
  groups.clear();
  for (int64_t query = 0; query < op.q.rows; ++query) {
    const Range keys = range_of(op, query);
    if (keys.begin < 0 || keys.size() <= 0 || keys.end > op.keys.rows) {
      fail("cached_attention: wanted a range of the {} keys that is not empty, got [{}, {}) for query {}",
           op.keys.rows, keys.begin, keys.end, query);
    }
    const auto continues = [&](const AttentionGroup& group) {
      return group.queries.size() < most_queries && keys.begin >= group.keys.begin &&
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
  const Range keys{range_of(op, lines.begin / sharers).begin, range_of(op, (lines.end - 1) / sharers).end};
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
    const Range own = range_of(op, (lines.begin + i) / sharers);
    float* const seen = scores.floats(i, own.begin - keys.begin);
    std::fill(scores.floats(i), seen, 0.0F);
    std::fill(seen + own.size(), scores.floats(i, scores.cols), 0.0F);
    if (op.soft_cap > 0) kernels.soft_cap(seen, op.soft_cap, seen, nullptr, own.size());
    sums[i] = kernels.exp(seen, kernels.max(seen, own.size()), seen, own.size());
  }
  std::fill_n(heads.floats(0), heads.rows * size, 0.0F);
  gemm({.a = scores, .b = cached(op.values), .out = heads, .chained = true}, scratch.packed);
  for (int64_t i = 0; i < heads.rows; ++i) {
    kernels.scale(heads.floats(i), 1 / sums[i], size);
    std::copy_n(heads.floats(i), size, place(op.out, i));
  }
}

}  // namespace

void reserve_for(const ops::CachedAttention& op, Context& context) {
  const int64_t longest = score_stride(op.keys.rows);
  context.groups.reserve(op.q.rows);
  reserve_on_each_thread(
      context, kMostLines * op.head_size + std::max(longest, std::min(kMostScores, kMostLines * longest)));
}

void run(const ops::CachedAttention& op, Context& context) {
  reserve_for(op, context);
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

TEMPER_CACHED_ATTENTION_OPS(TEMPER_DEFINE_RESERVE)

}  // namespace temper::cpu
