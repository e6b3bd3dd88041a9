#include "data/text/packing.h"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "base/random.h"

namespace temper {
namespace {

struct Sequence {
  std::span<const int32_t> ids;
  bool is_long = false;  // for LongRoPE, which then rotates all its tokens otherwise
};

Sequence sequence_of(const Example& row, std::optional<int64_t> long_rope_from) {
  const int64_t length = length_of(row);
  return {std::span(row.ids).first(length), long_rope_from && length > *long_rope_from};
}

int64_t shared_tokens(const Sequence& a, const Sequence& b) {
  return a.is_long == b.is_long ? std::ranges::mismatch(a.ids, b.ids).in1 - a.ids.begin() : 0;
}

void add_dropout_keys(TokenBatch& batch, std::span<const int32_t> ids, int64_t shared, uint64_t hash) {
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    hash = Random(hash, ids[i]).next();
    if (i >= shared) batch.dropout_keys.push_back(static_cast<int32_t>(hash));
  }
}

// Rows that have the same label after a shared token need its logits once.
void merge_equal_targets(TokenBatch& batch) {
  std::vector<std::pair<int32_t, int32_t>> all(batch.outputs.size());
  for (size_t i = 0; i < all.size(); ++i) all[i] = {batch.outputs[i], batch.labels[i]};
  auto distinct = all;
  std::ranges::sort(distinct);
  distinct.erase(std::ranges::unique(distinct).begin(), distinct.end());
  for (const auto& target : all)
    batch.targets.push_back(
        static_cast<int32_t>(std::ranges::lower_bound(distinct, target) - distinct.begin()));
  batch.outputs.resize(distinct.size());
  batch.labels.resize(distinct.size());
  for (size_t i = 0; i < distinct.size(); ++i) std::tie(batch.outputs[i], batch.labels[i]) = distinct[i];
}

}  // namespace

Rows rows_of(std::span<const Example> examples) {
  Rows rows(examples.size());
  std::transform(examples.begin(), examples.end(), rows.begin(),
                 [](const Example& example) { return &example; });
  return rows;
}

int64_t length_of(const Example& row) {
  return row.trained.rend() - std::find(row.trained.rbegin(), row.trained.rend(), true);
}

std::vector<int64_t> lengths_of(const Rows& rows) {
  std::vector<int64_t> lengths;
  for (const Example* row : rows) lengths.push_back(length_of(*row));
  return lengths;
}

int64_t targets_of(const Example& row) { return std::count(row.trained.begin(), row.trained.end(), true); }

RowCounts count(const Rows& rows) {
  RowCounts counts;
  for (const Example* row : rows) {
    counts.tokens += length_of(*row);
    counts.targets += targets_of(*row);
    counts.longest = std::max(counts.longest, length_of(*row));
    counts.shortest = std::min(counts.shortest, length_of(*row));
  }
  return counts;
}

TokenBatch pack(const Rows& rows, const Packing& packing) {
  TokenBatch batch;
  Sequence last;  // that added tokens
  for (const Example* row : rows) {
    const int64_t length = length_of(*row);
    Sequence sequence = sequence_of(*row, packing.long_rope_from);
    sequence.ids = sequence.ids.first(length - (packing.without_last ? 1 : 0));
    const int64_t shared = packing.as_tree ? shared_tokens(last, sequence) : 0;
    if (shared < std::ssize(sequence.ids)) {
      packing.as_tree ? batch.add_branch(sequence.ids, shared, length)
                      : batch.add_sequence(sequence.ids, length);
      if (packing.dropout_seed) add_dropout_keys(batch, sequence.ids, shared, *packing.dropout_seed);
      last = sequence;
    }
    for (int64_t i = 1; i < length; ++i) {
      if (!row->trained[i]) continue;
      const auto place = static_cast<int32_t>(batch.key_begin.back() + i - 1);
      batch.outputs.push_back(packing.as_tree ? batch.paths[place] : place);
      batch.labels.push_back(row->ids[i]);
    }
  }
  if (packing.as_tree) merge_equal_targets(batch);
  return batch;
}

PrefixOrder prefix_order(const Rows& rows, std::optional<int64_t> long_rope_from) {
  std::vector<Sequence> sequences;
  sequences.reserve(rows.size());
  for (const Example* row : rows) sequences.push_back(sequence_of(*row, long_rope_from));
  PrefixOrder order{std::vector<int64_t>(rows.size()), std::vector<int64_t>(rows.size())};
  std::iota(order.rows.begin(), order.rows.end(), 0);
  std::ranges::stable_sort(order.rows, [&](int64_t left, int64_t right) {
    const Sequence &a = sequences[left], &b = sequences[right];
    return a.is_long != b.is_long ? b.is_long : std::ranges::lexicographical_compare(a.ids, b.ids);
  });
  for (size_t i = 1; i < rows.size(); ++i)
    order.shared[i] = shared_tokens(sequences[order.rows[i - 1]], sequences[order.rows[i]]);
  return order;
}

}  // namespace temper
