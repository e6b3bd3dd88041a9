#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "backend/check/case_tensors.h"
#include "backend/check/op_table.h"
#include "base/integers.h"

namespace temper::cases {

using enum DType;
using enum ops::Layout;
using enum ops::Pairing;
using enum ops::Activation;

// Cuts column slices off a matrix, from left to right, each starting where a GPU allows.
struct Slicer {
  Tensor matrix;
  int64_t at = 0;

  Tensor take(int64_t cols) {
    return matrix.slice_cols(std::exchange(at, at + round_up(cols, kRowAlignment)), cols);
  }
};

// Each row has a large value at one end, so that a sum that misses it is wrong by more than bf16's rounding.
inline Tensor spiked_input(CaseTensors& t, DType type, int64_t rows, int64_t cols) {
  return t.filled(type, rows, cols, [&](int64_t row, int64_t col) {
    const bool is_spike = col == (row % 2 == 0 ? cols - 1 : 0);
    return is_spike ? std::sqrt(static_cast<float>(cols)) / 4 : t.random().symmetric(1);
  });
}

constexpr int64_t kPositions = 40;

inline Tensor rope_table(CaseTensors& t, int64_t pairs) {
  return t.filled(kF32, kPositions, 2 * pairs, [&](int64_t position, int64_t col) {
    const double angle = position * std::pow(100.0, -static_cast<double>(col % pairs) / pairs);
    return static_cast<float>(col < pairs ? std::cos(angle) : std::sin(angle));
  });
}

// `count` different numbers below `limit` in no order, with both ends among them if there is room.
inline std::vector<int32_t> distinct_indices(CaseTensors& t, int64_t count, int64_t limit) {
  std::vector<int32_t> values(limit);
  std::iota(values.begin(), values.end(), 0);
  t.random().shuffle(values);
  std::stable_partition(values.begin(), values.end(), [&](int32_t i) { return i == 0 || i == limit - 1; });
  values.resize(count);
  return values;
}

using Table = std::vector<OpCase>;

template <class Case>
void add(Table& table, std::string name, const Case& description) {
  table.push_back({std::move(name), [description](CaseTensors& t) { return description.make(t); }});
}

}  // namespace temper::cases
