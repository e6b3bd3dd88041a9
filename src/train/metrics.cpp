#include "train/metrics.h"

#include <algorithm>

namespace temper {

void Metrics::declare(const std::string& name) {
  if (std::ranges::count(entries_, name, &Entry::name) == 0) entries_.push_back({name});
}

void Metrics::add(std::string_view name, double sum, double count) {
  const auto entry = std::ranges::find(entries_, name, &Entry::name);
  TEMPER_ASSERT(entry != entries_.end());
  entry->sum += sum;
  entry->count += count;
}

void Metrics::sum_over(Ranks& ranks) {
  computed_tokens = static_cast<int64_t>(ranks.sum(static_cast<double>(computed_tokens)));
  for (Entry& entry : entries_) entry = {entry.name, ranks.sum(entry.sum), ranks.sum(entry.count)};
}

Metrics::Means Metrics::means() const {
  Means means;
  for (const auto& [name, sum, count] : entries_) {
    if (count > 0) means.emplace_back(name, sum / count);
  }
  return means;
}

std::string describe(const Loss& loss) {
  std::string text = fmt::format("{:.4f}", loss.mean());
  for (const auto& [name, mean] : loss.metrics.means()) text += fmt::format("  {} {:.4f}", name, mean);
  return text;
}

}  // namespace temper
