#include "data/text/packing.h"

#include <algorithm>

namespace temper {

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

TokenBatch pack(const Rows& rows) {
  TokenBatch batch;
  for (const Example* row : rows) {
    const int64_t length = length_of(*row);
    for (int64_t i = 1; i < length; ++i) {
      if (!row->trained[i]) continue;
      batch.outputs.push_back(static_cast<int32_t>(batch.size() + i - 1));
      batch.labels.push_back(row->ids[i]);
    }
    batch.add_sequence(std::span(row->ids).first(length));
  }
  return batch;
}

}  // namespace temper
