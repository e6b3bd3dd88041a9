#include "models/blocks/rope_table.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace temper {
namespace {

// How much of a frequency is kept as it is, rather than divided by the scaling's factor.
double kept_share(const Llama3Scaling& scaling, double frequency) {
  const double turns = static_cast<double>(scaling.original_context) * frequency / (2 * std::numbers::pi);
  return std::clamp(
      (turns - scaling.low_frequency_factor) / (scaling.high_frequency_factor - scaling.low_frequency_factor),
      0.0, 1.0);
}

double kept_share(const YarnScaling& scaling, double theta, double size, double pair) {
  const auto pair_that_turns = [&](double turns) {
    return size / 2 *
           std::log(static_cast<double>(scaling.original_context) / (2 * std::numbers::pi * turns)) /
           std::log(theta);
  };
  const double fast = pair_that_turns(scaling.beta_fast);
  const double slow = pair_that_turns(scaling.beta_slow);
  const double first = std::max(scaling.truncate ? std::floor(fast) : fast, 0.0);
  const double last = std::min(scaling.truncate ? std::ceil(slow) : slow, size - 1);
  return 1 - std::clamp((pair - first) / (last == first ? 0.001 : last - first), 0.0, 1.0);
}

}  // namespace

// Models were trained with frequencies and angles rounded to f32, so they are rounded at the same points
// here.
std::vector<float> rope_frequencies(const RopeConfig& config, int64_t rotated_size, bool long_sequence) {
  const std::vector<float>& divisors =
      long_sequence && config.long_rope ? config.long_rope->divisors : config.divisors;
  std::vector<float> frequencies;
  for (int64_t pair = 0; pair < rotated_size / 2; ++pair) {
    const float exponent = static_cast<float>(2 * pair) / static_cast<float>(rotated_size);
    double frequency = 1.0F / static_cast<float>(std::pow(config.theta, double{exponent}));
    const auto slow_down = [&](double kept, double factor) { frequency *= kept + (1 - kept) / factor; };
    if (config.llama3) slow_down(kept_share(*config.llama3, frequency), config.llama3->factor);
    if (config.yarn) {
      slow_down(kept_share(*config.yarn, config.theta, static_cast<double>(rotated_size),
                           static_cast<double>(pair)),
                config.yarn->factor);
    }
    frequencies.push_back(
        static_cast<float>(frequency / config.linear_factor / (divisors.empty() ? 1 : divisors.at(pair))));
  }
  return frequencies;
}

std::vector<float> rope_table(const std::vector<float>& frequencies, int64_t positions, double magnitude,
                              const std::optional<QueryGrowth>& growth) {
  const int64_t pairs = std::ssize(frequencies);
  std::vector<float> table(positions * 2 * pairs);
  for (int64_t position = 0; position < positions; ++position) {
    const int64_t periods = growth ? position / growth->period : 0;
    const auto radius =
        static_cast<float>(periods > 0 ? magnitude * (1 + growth->rate * std::log1p(periods)) : magnitude);
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const float angle = static_cast<float>(position) * frequencies[pair];
      table[position * 2 * pairs + pair] = radius * std::cos(angle);
      table[position * 2 * pairs + pairs + pair] = radius * std::sin(angle);
    }
  }
  return table;
}

void RopeTables::add(const Rotation& rotation) {
  if (std::ranges::none_of(tables_, [&](const auto& entry) { return entry.first == rotation; }))
    tables_.emplace_back(rotation, Tensor());
}

void RopeTables::allow_positions(Backend& backend, int64_t count) {
  if (count <= positions_) return;
  positions_ = count;
  for (auto& [rotation, table] : tables_) {
    const auto& [rope, size, growth] = rotation;
    const int64_t short_rows = rope.long_rope ? std::min(count, rope.long_rope->original_context) : count;
    table = backend.allocate(DType::kF32, short_rows < count ? short_rows + count : count, size);
    if (backend.counting_only()) continue;
    backend.write(table.slice_rows(0, short_rows),
                  rope_table(rope_frequencies(rope, size), short_rows, rope.magnitude, growth));
    if (short_rows < count)
      backend.write(table.slice_rows(short_rows, count),
                    rope_table(rope_frequencies(rope, size, true), count, rope.magnitude, growth));
  }
}

Tensor RopeTables::of(const Rotation& rotation) const {
  return std::ranges::find(tables_, rotation, &std::pair<Rotation, Tensor>::first)->second;
}

}  // namespace temper
