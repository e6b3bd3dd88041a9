// The 8x8 matrix product of Apple's GPUs.

#include <array>

#include "emulation/metal/signature.h"

namespace temper::emulator {
namespace {

// The lane that holds each pair of adjacent columns, row by row.
using Layout = std::array<std::array<int, 4>, 8>;

// Each 4x4 quadrant has eight consecutive lanes. Apple does not specify this; MLX's kernels rely on it.
constexpr Layout kApples{{{0, 1, 8, 9},
                          {2, 3, 10, 11},
                          {4, 5, 12, 13},
                          {6, 7, 14, 15},
                          {16, 17, 24, 25},
                          {18, 19, 26, 27},
                          {20, 21, 28, 29},
                          {22, 23, 30, 31}}};

constexpr Layout kAlongRows = [] {
  Layout layout{};
  for (int lane = 0; lane < 32; ++lane) layout[lane / 4][lane % 4] = lane;
  return layout;
}();

const Layout* layout = &kApples;

}  // namespace

void use_apples_lane_layout(bool apples) { layout = apples ? &kApples : &kAlongRows; }

void multiply_accumulate(void* const* deposits, int /*lanes*/) {
  const auto holder = [&](int row, int col) -> MatrixElements& {
    return *static_cast<MatrixElements*>(deposits[(*layout)[row][col / 2]]);
  };
  std::array<std::array<float, 8>, 8> b;
  for (int k = 0; k < 8; ++k) {
    for (int col = 0; col < 8; ++col) b[k][col] = holder(k, col).b[col % 2];
  }
  for (int row = 0; row < 8; ++row) {
    std::array<float, 8> sums;
    for (int col = 0; col < 8; ++col) sums[col] = holder(row, col).c[col % 2];
    for (int k = 0; k < 8; ++k) {
      const float a = holder(row, k).a[k % 2];
      for (int col = 0; col < 8; ++col) sums[col] += a * b[k][col];
    }
    for (int col = 0; col < 8; ++col) holder(row, col).c[col % 2] = sums[col];
  }
}

}  // namespace temper::emulator
