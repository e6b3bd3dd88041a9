#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "quant/quantize_kernels.h"

// The search for GGUF's scales. A part is the 16 or 32 values that share a scale, which is found by trying
// several roundings and fitting each by least squares. Where parts' scales are themselves small integers
// times a block's, the integers on either side of the ideal are then tried.
namespace temper {

template <class Function>
SearchLanes by_lane(Function function) {
  SearchLanes result;
  for (int lane = 0; lane < kSearchLanes; ++lane) result[lane] = function(lane);
  return result;
}

// 0 for a divisor so small that f16 scales would make it 0.
inline float ratio(float value, float divisor) {
  const bool usable = std::abs(divisor) > 1e-20F;
  return (usable ? value : 0) / (usable ? divisor : 1);
}

inline float as_f16(float value) { return f16_to_float(float_to_f16(value)); }

// For each lane, value = scale * code - min.
struct ScaleFit {
  SearchLanes scale{}, min{};
};

// Sixteen parts of kSize values, and codes for them from `low` to `high`.
template <int kSize>
class ScaleSearch {
 public:
  ScaleSearch(const float* from, float low, float high) : low_(low), high_(high) {
    for (int lane = 0; lane < kSearchLanes; ++lane) {
      for (int i = 0; i < kSize; ++i) values_[i][lane] = from[lane * kSize + i];
    }
    for (const SearchLanes& row : values_) {
      total_ = by_lane([&](int l) { return total_[l] + row[l]; });
      least_ = by_lane([&](int l) { return float{std::min(least_[l], row[l])}; });
      most_ = by_lane([&](int l) { return float{std::max(most_[l], row[l])}; });
    }
  }

  // The value that is furthest from zero.
  float extreme(int lane) const { return -least_[lane] > most_[lane] ? least_[lane] : most_[lane]; }
  int code(int lane, int i) const { return static_cast<int>(codes_[i][lane] - low_); }

  // Takes the nearest codes.
  CodeSums round(const ScaleFit& fit) {
    const CodeRule rule{fit.min, by_lane([&](int l) { return ratio(1, fit.scale[l]); }), low_, high_};
    return round_lanes_(values_.data(), kSize, rule, codes_.data());
  }

  // The squared error, less the sum of the squared values, which is the same for all fits.
  SearchLanes loss(const ScaleFit& fit, const CodeSums& sums) const {
    return by_lane([&](int l) {
      const float scale = fit.scale[l];
      const float min = fit.min[l];
      return scale * (scale * sums.squares[l] - 2 * (sums.products[l] + min * sums.codes[l])) +
             min * (kSize * min + 2 * total_[l]);
    });
  }

  // The extreme value is put at or near the lowest code, which has no positive twin.
  ScaleFit search_through_zero() {
    Best best;
    for (const float beyond : {0.0F, -0.9F, -0.6F, -0.3F, 0.25F, 0.5F, 0.8F}) {
      const CodeSums sums = round({by_lane([&](int l) { return extreme(l) / (low_ - beyond); })});
      const ScaleFit fitted{by_lane([&](int l) { return ratio(sums.products[l], sums.squares[l]); })};
      best.offer(fitted, loss(fitted, sums));
    }
    return best.fit;
  }

  // The least and the greatest value are each put a little inside or outside the codes' range.
  ScaleFit search_with_min() {
    Best best;
    const auto fit_from = [&](const ScaleFit& start) {
      const CodeSums sums = round(start);
      const ScaleFit fitted = fit_with_min(sums);
      best.offer(fitted, loss(fitted, sums));
    };
    for (const float below : {-0.25F, 0.05F, 0.35F}) {
      for (const float above : {-0.45F, -0.15F, 0.15F, 0.45F}) {
        const auto scale = by_lane([&](int l) { return (most_[l] - least_[l]) / (high_ + below + above); });
        fit_from({scale, by_lane([&](int l) { return -least_[l] - below * scale[l]; })});
      }
    }
    fit_from(best.fit);
    return best.fit;
  }

  // Of the fits whose scale and min are whole multiples of `units`, those around `ideal` are tried. Leaves
  // the codes of the best, and returns its multiples, which lie from `least` to `most`.
  ScaleFit settle(const ScaleFit& ideal, const ScaleFit& units, float least, float most, bool has_min) {
    const auto below = [&](const SearchLanes& wanted, const SearchLanes& unit) {
      return by_lane([&](int l) {
        const float above_least = std::clamp(ratio(wanted[l], unit[l]) - least, 0.0F, most - least - 1);
        return least + static_cast<float>(static_cast<int>(above_least));
      });
    };
    const auto times_units = [&](const ScaleFit& multiples) {
      return ScaleFit{by_lane([&](int l) { return multiples.scale[l] * units.scale[l]; }),
                      by_lane([&](int l) { return multiples.min[l] * units.min[l]; })};
    };
    const ScaleFit floor{below(ideal.scale, units.scale), below(ideal.min, units.min)};
    Best best;
    for (int corner = 0; corner < (has_min ? 4 : 2); ++corner) {
      const ScaleFit multiples{
          by_lane([&](int l) { return floor.scale[l] + static_cast<float>(corner & 1); }),
          by_lane([&](int l) { return floor.min[l] + static_cast<float>(corner >> 1); })};
      const ScaleFit fit = times_units(multiples);
      best.offer(multiples, loss(fit, round(fit)));
    }
    round(times_units(best.fit));
    return best.fit;
  }

  // For sixteen parts of one block, whose scales are multiples, from -limit to limit - 1, of an f16. Leaves
  // the codes, and returns that unit and the multiples.
  std::pair<float, SearchLanes> settle_signed(float limit) {
    const ScaleFit ideal = search_through_zero();
    const auto [least, most] = std::minmax_element(ideal.scale.begin(), ideal.scale.end());
    const float unit = as_f16((-*least > *most ? *least : *most) / -limit);
    return {unit, settle(ideal, {by_lane([&](int) { return unit; })}, -limit, limit - 1, false).scale};
  }

 private:
  struct Best {
    void offer(const ScaleFit& offered, const SearchLanes& losses) {
      const auto pick = [&](const SearchLanes& fresh, const SearchLanes& old) {
        return by_lane([&](int l) {
          const float a = fresh[l];
          const float b = old[l];
          return losses[l] < loss[l] ? a : b;
        });
      };
      fit = {pick(offered.scale, fit.scale), pick(offered.min, fit.min)};
      loss = pick(losses, loss);
    }

    ScaleFit fit;
    SearchLanes loss = by_lane([](int) { return std::numeric_limits<float>::infinity(); });
  };

  // The format has no negative min. Where all codes are equal, the min alone or the scale alone fits.
  ScaleFit fit_with_min(const CodeSums& sums) const {
    ScaleFit fit;
    fit.min = by_lane([&](int l) {
      const float slope = ratio(kSize * sums.products[l] - sums.codes[l] * total_[l],
                                kSize * sums.squares[l] - sums.codes[l] * sums.codes[l]);
      const float min = (slope * sums.codes[l] - total_[l]) / kSize;
      return min > 0 ? min : 0;
    });
    fit.scale =
        by_lane([&](int l) { return ratio(sums.products[l] + fit.min[l] * sums.codes[l], sums.squares[l]); });
    return fit;
  }

  std::array<SearchLanes, kSize> values_, codes_;
  SearchLanes total_{}, least_{}, most_{};  // least_ and most_ count zero among the values
  float low_, high_;
  decltype(QuantizeKernels::round_lanes) round_lanes_ = quantize_kernels().round_lanes;
};

}  // namespace temper
