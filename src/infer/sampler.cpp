#include "infer/sampler.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/error.h"

namespace temper {
namespace {

struct Candidate {
  float weight;  // relative to the likeliest token's
  int32_t id;
};

bool likelier(const Candidate& a, const Candidate& b) {
  return a.weight != b.weight ? a.weight > b.weight : a.id < b.id;
}

double total_of(const std::vector<Candidate>& candidates) {
  double total = 0;
  for (const Candidate& candidate : candidates) total += candidate.weight;
  return total;
}

// The first candidate at which the running total passes `mass`.
size_t index_at(const std::vector<Candidate>& candidates, double mass) {
  size_t index = 0;
  for (; index + 1 < candidates.size(); ++index) {
    mass -= candidates[index].weight;
    if (mass < 0) break;
  }
  return index;
}

// Keeps the fewest likeliest candidates that hold `share` of the weight.
void keep_nucleus(std::vector<Candidate>& candidates, double share) {
  const double total = total_of(candidates);
  // Those under this weight hold less than 1 - share between them, so they need no sorting.
  const double floor = std::min(1.0, (1 - share) * total / static_cast<double>(candidates.size()));
  std::erase_if(candidates, [&](const Candidate& candidate) { return candidate.weight < floor; });
  std::sort(candidates.begin(), candidates.end(), likelier);
  candidates.resize(index_at(candidates, std::nextafter(share * total, 0.0)) + 1);
}

}  // namespace

int32_t Sampler::choose(std::span<const float> logits) {
  if (!std::all_of(logits.begin(), logits.end(), [](float logit) { return std::isfinite(logit); })) {
    fail(
        "the model's output is not finite: its weights or its adapter are damaged, or `temper doctor` will "
        "name a kernel");
  }
  const auto best = std::max_element(logits.begin(), logits.end());
  if (options_.temperature == 0) return static_cast<int32_t>(best - logits.begin());

  std::vector<Candidate> candidates;
  candidates.reserve(logits.size());
  for (int32_t id = 0; id < std::ssize(logits); ++id) {
    const auto weight = static_cast<float>(std::exp((logits[id] - *best) / options_.temperature));
    if (weight > 0) candidates.push_back({weight, id});
  }
  if (options_.top_k > 0 && options_.top_k < std::ssize(candidates)) {
    std::partial_sort(candidates.begin(), candidates.begin() + options_.top_k, candidates.end(), likelier);
    candidates.resize(options_.top_k);
  }
  if (options_.top_p < 1) keep_nucleus(candidates, options_.top_p);
  return candidates[index_at(candidates, random_.uniform() * total_of(candidates))].id;
}

}  // namespace temper
