// The matrix products of Apple's GPUs.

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

// As MLX's steel/gemm/nax.h has it, a tensor is made of 16x16 fragments. Where a lane has two columns of an
// 8x8 matrix, it has four of a fragment, in two rows that are 8 apart.
void multiply_tensors(void* const* deposits, int /*lanes*/) {
  const auto holder = [&](int row, int col) -> TensorElements& {
    return *static_cast<TensorElements*>(deposits[(*layout)[row % 8][col / 4]]);
  };
  const auto element = [](int fragment, int row, int col) { return 8 * fragment + row / 8 * 4 + col % 4; };
  const bool transposed = holder(0, 0).transposes_right;
  for (int fragment = 0; fragment < 2; ++fragment) {
    std::array<std::array<float, 16>, 16> right;
    for (int row = 0; row < 16; ++row) {
      for (int col = 0; col < 16; ++col)
        (transposed ? right[col][row] : right[row][col]) =
            holder(row, col).right[element(fragment, row, col)];
    }
    for (int row = 0; row < 16; ++row) {
      std::array<float, 16> sums{};
      for (int k = 0; k < 16; ++k) {
        const float left = holder(row, k).left[element(0, row, k)];
        for (int col = 0; col < 16; ++col) sums[col] += left * right[k][col];
      }
      for (int col = 0; col < 16; ++col) holder(row, col).sums[element(fragment, row, col)] += sums[col];
    }
  }
}

}  // namespace temper::emulator
