// A part is the 16 or 32 values that share a scale. Its scale is found by trying several roundings and
// fitting each by least squares. Where parts' scales are themselves small integers times a block's, the
// integers on either side of the ideal are then tried. Compiled with -ffp-contract=off, so that every
// processor gives the same bytes.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "base/error.h"
#include "quant/gguf_blocks.h"
#include "quant/quantize_kernels.h"

namespace temper {
namespace {

template <class Function>
SearchLanes by_lane(Function function) {
  SearchLanes result;
  for (int lane = 0; lane < kSearchLanes; ++lane) result[lane] = function(lane);
  return result;
}

// 0 for a divisor so small that f16 scales would make it 0.
float ratio(float value, float divisor) {
  const bool usable = std::abs(divisor) > 1e-20F;
  return (usable ? value : 0) / (usable ? divisor : 1);
}

float as_f16(float value) { return f16_to_float(float_to_f16(value)); }

// value = scale * code - min
struct Lines {
  SearchLanes scale{}, min{};
};

// Sixteen parts of kSize values, and codes for them from `low` to `high`.
template <int kSize>
class Parts {
 public:
  Parts(const float* from, float low, float high) : low_(low), high_(high) {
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
  CodeSums round(const Lines& lines) {
    const CodeRule rule{lines.min, by_lane([&](int l) { return ratio(1, lines.scale[l]); }), low_, high_};
    return round_lanes_(values_.data(), kSize, rule, codes_.data());
  }

  // The squared error, less the sum of the squared values, which is the same for all lines.
  SearchLanes loss(const Lines& lines, const CodeSums& sums) const {
    return by_lane([&](int l) {
      const float scale = lines.scale[l];
      const float min = lines.min[l];
      return scale * (scale * sums.squares[l] - 2 * (sums.products[l] + min * sums.codes[l])) +
             min * (kSize * min + 2 * total_[l]);
    });
  }

  // The extreme value is put at or near the lowest code, which has no positive twin.
  Lines search_through_zero() {
    Best best;
    for (const float beyond : {0.0F, -0.9F, -0.6F, -0.3F, 0.25F, 0.5F, 0.8F}) {
      const CodeSums sums = round({by_lane([&](int l) { return extreme(l) / (low_ - beyond); })});
      const Lines fitted{by_lane([&](int l) { return ratio(sums.products[l], sums.squares[l]); })};
      best.offer(fitted, loss(fitted, sums));
    }
    return best.lines;
  }

  // The least and the greatest value are each put a little inside or outside the codes' range.
  Lines search_with_min() {
    Best best;
    const auto fit_from = [&](const Lines& start) {
      const CodeSums sums = round(start);
      const Lines fitted = fit_with_min(sums);
      best.offer(fitted, loss(fitted, sums));
    };
    for (const float below : {-0.25F, 0.05F, 0.35F}) {
      for (const float above : {-0.45F, -0.15F, 0.15F, 0.45F}) {
        const auto scale = by_lane([&](int l) { return (most_[l] - least_[l]) / (high_ + below + above); });
        fit_from({scale, by_lane([&](int l) { return -least_[l] - below * scale[l]; })});
      }
    }
    fit_from(best.lines);
    return best.lines;
  }

  // Of the lines whose scale and min are whole multiples of `units`, those around `ideal` are tried. Leaves
  // the codes of the best, and returns its multiples, which lie from `least` to `most`.
  Lines settle(const Lines& ideal, const Lines& units, float least, float most, bool has_min) {
    const auto below = [&](const SearchLanes& wanted, const SearchLanes& unit) {
      return by_lane([&](int l) {
        const float above_least = std::clamp(ratio(wanted[l], unit[l]) - least, 0.0F, most - least - 1);
        return least + static_cast<float>(static_cast<int>(above_least));
      });
    };
    const auto times_units = [&](const Lines& multiples) {
      return Lines{by_lane([&](int l) { return multiples.scale[l] * units.scale[l]; }),
                   by_lane([&](int l) { return multiples.min[l] * units.min[l]; })};
    };
    const Lines floor{below(ideal.scale, units.scale), below(ideal.min, units.min)};
    Best best;
    for (int corner = 0; corner < (has_min ? 4 : 2); ++corner) {
      const Lines multiples{by_lane([&](int l) { return floor.scale[l] + static_cast<float>(corner & 1); }),
                            by_lane([&](int l) { return floor.min[l] + static_cast<float>(corner >> 1); })};
      const Lines lines = times_units(multiples);
      best.offer(multiples, loss(lines, round(lines)));
    }
    round(times_units(best.lines));
    return best.lines;
  }

 private:
  struct Best {
    void offer(const Lines& offered, const SearchLanes& losses) {
      const auto pick = [&](const SearchLanes& fresh, const SearchLanes& old) {
        return by_lane([&](int l) {
          const float a = fresh[l];
          const float b = old[l];
          return losses[l] < loss[l] ? a : b;
        });
      };
      lines = {pick(offered.scale, lines.scale), pick(offered.min, lines.min)};
      loss = pick(losses, loss);
    }

    Lines lines;
    SearchLanes loss = by_lane([](int) { return std::numeric_limits<float>::infinity(); });
  };

  // The format has no negative min. Where all codes are equal, the min alone or the scale alone fits.
  Lines fit_with_min(const CodeSums& sums) const {
    Lines lines;
    lines.min = by_lane([&](int l) {
      const float slope = ratio(kSize * sums.products[l] - sums.codes[l] * total_[l],
                                kSize * sums.squares[l] - sums.codes[l] * sums.codes[l]);
      const float min = (slope * sums.codes[l] - total_[l]) / kSize;
      return min > 0 ? min : 0;
    });
    lines.scale = by_lane(
        [&](int l) { return ratio(sums.products[l] + lines.min[l] * sums.codes[l], sums.squares[l]); });
    return lines;
  }

  std::array<SearchLanes, kSize> values_, codes_;
  SearchLanes total_{}, least_{}, most_{};  // the last two count zero among the values
  float low_, high_;
  decltype(QuantizeKernels::round_lanes) round_lanes_ = quantize_kernels().round_lanes;
};

template <class Block>
void store_block(const Block& block, void* blocks, int index) {
  std::memcpy(static_cast<char*>(blocks) + index * sizeof(Block), &block, sizeof(Block));
}

// A search gains too little here. -128 is left unused, as other programs' kernels may negate codes.
void encode_q8(const float* values, void* blocks) {
  Parts<32> parts(values, -127, 127);
  const Lines lines{by_lane([&](int l) { return as_f16(std::abs(parts.extreme(l)) / 127); })};
  parts.round(lines);
  for (int lane = 0; lane < kSearchLanes; ++lane) {
    BlockQ80 block{float_to_f16(lines.scale[lane])};
    for (int j = 0; j < 32; ++j) block.codes[j] = static_cast<int8_t>(parts.code(lane, j) - 127);
    store_block(block, blocks, lane);
  }
}

template <class Block>  // Q4_0 or Q5_0
void encode_single_scale(const float* values, void* blocks) {
  constexpr bool kFive = std::is_same_v<Block, BlockQ50>;
  Parts<32> parts(values, kFive ? -16 : -8, kFive ? 15 : 7);
  const Lines ideal = parts.search_through_zero();
  const Lines lines{by_lane([&](int l) { return as_f16(ideal.scale[l]); })};
  parts.round(lines);
  for (int lane = 0; lane < kSearchLanes; ++lane) {
    Block block{float_to_f16(lines.scale[lane])};
    for (int j = 0; j < 16; ++j)
      block.low[j] = (parts.code(lane, j) & 15) | ((parts.code(lane, 16 + j) & 15) << 4);
    if constexpr (kFive) {
      for (int j = 0; j < 32; ++j) block.high[j / 8] |= (parts.code(lane, j) >> 4) << (j % 8);
    }
    store_block(block, blocks, lane);
  }
}

template <class Block>  // Q4_K or Q5_K, two of them
void encode_with_mins(const float* values, void* blocks) {
  constexpr bool kFive = std::is_same_v<Block, BlockQ5K>;
  Parts<32> parts(values, 0, kFive ? 31 : 15);
  const Lines ideal = parts.search_with_min();
  const auto unit_of = [](const SearchLanes& wanted) {
    const std::array units{as_f16(*std::max_element(wanted.begin(), wanted.begin() + 8) / 63),
                           as_f16(*std::max_element(wanted.begin() + 8, wanted.end()) / 63)};
    return by_lane([&](int l) { return units[l / 8]; });
  };
  const Lines units{unit_of(ideal.scale), unit_of(ideal.min)};
  const Lines multiples = parts.settle(ideal, units, 0, 63, true);
  for (int first = 0; first < kSearchLanes; first += 8) {
    Block block{float_to_f16(units.scale[first]), float_to_f16(units.min[first])};
    for (int p = 0; p < 4; ++p) {
      for (int which = 0; which < 2; ++which) {
        const SearchLanes& from = which == 0 ? multiples.scale : multiples.min;
        const auto later = static_cast<int>(from[first + 4 + p]);
        block.parts[4 * which + p] = static_cast<int>(from[first + p]) | (later >> 4 << 6);
        block.parts[8 + p] |= (later & 15) << (4 * which);
      }
    }
    for (int j = 0; j < 32; ++j) {
      for (int p = 0; p < 8; p += 2) {
        const int even = parts.code(first + p, j);
        const int odd = parts.code(first + p + 1, j);
        block.low[16 * p + j] = (even & 15) | ((odd & 15) << 4);
        if constexpr (kFive) block.high[j] |= ((even >> 4) | (odd >> 4 << 1)) << p;
      }
    }
    store_block(block, blocks, first / 8);
  }
}

BlockQ6K encode_q6_block(const float* values) {
  Parts<16> parts(values, -32, 31);
  const Lines ideal = parts.search_through_zero();
  const auto [least, most] = std::minmax_element(ideal.scale.begin(), ideal.scale.end());
  const float unit = as_f16((-*least > *most ? *least : *most) / -128);
  const Lines multiples = parts.settle(ideal, {by_lane([&](int) { return unit; })}, -128, 127, false);
  BlockQ6K block{.scale = float_to_f16(unit)};
  for (int p = 0; p < 16; ++p) {
    block.parts[p] = static_cast<int8_t>(multiples.scale[p]);
    const int quarter = p / 2 % 4;
    for (int j = 0; j < 16; ++j) {
      block.low[p / 8 * 64 + p % 4 * 16 + j] |= (parts.code(p, j) & 15) << (quarter / 2 * 4);
      block.high[p / 8 * 32 + p % 2 * 16 + j] |= (parts.code(p, j) >> 4) << (2 * quarter);
    }
  }
  return block;
}

void encode_q6(const float* values, void* blocks) {
  for (int i = 0; i < 2; ++i) store_block(encode_q6_block(values + 256 * i), blocks, i);
}

}  // namespace

void quantize_gguf_tile(DType type, const float* values, void* blocks) {
  constexpr std::array kByType{encode_q8,
                               encode_single_scale<BlockQ40>,
                               encode_single_scale<BlockQ50>,
                               encode_with_mins<BlockQ4K>,
                               encode_with_mins<BlockQ5K>,
                               encode_q6};
  TEMPER_ASSERT(is_gguf_type(type));
  kByType.at(static_cast<size_t>(type) - static_cast<size_t>(DType::kQ80))(values, blocks);
}

}  // namespace temper
