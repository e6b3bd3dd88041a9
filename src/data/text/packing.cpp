#include "data/text/packing.h"

#include <algorithm>
#include <map>

#include "base/error.h"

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

// Longest first, each into the fullest group that has room.
std::vector<Rows> split_to_fit(Rows rows, int64_t capacity, int64_t most_rows) {
  std::stable_sort(rows.begin(), rows.end(), [](auto* a, auto* b) { return length_of(*a) > length_of(*b); });
  std::vector<Rows> groups;
  std::multimap<int64_t, size_t> group_by_room;
  for (const Example* row : rows) {
    const int64_t length = length_of(*row);
    TEMPER_ASSERT(length <= capacity);
    auto fitting = group_by_room.lower_bound(length);
    if (fitting == group_by_room.end()) {
      fitting = group_by_room.emplace(capacity, groups.size());
      groups.emplace_back();
    }
    const auto [room, group] = *fitting;
    groups[group].push_back(row);
    group_by_room.erase(fitting);
    if (std::ssize(groups[group]) < most_rows) group_by_room.emplace(room - length, group);
  }
  return groups;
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
