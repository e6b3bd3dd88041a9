#pragma once

// Tiles on the neural accelerators of the M5 and later, in Metal Shading Language 4.0. A factor is a
// cooperative tensor of bfloat, which is spread over the lanes as a result is. lanes.h comes before this
// file.

#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>

static_assert(TILE_ROWS == 16, "matmul2d has no lower tiles");

// Two pairs for each of the lane's rows.
struct TileA {
  unsigned pair[4];
};
// As it is stored.
struct TileB {
  TileA matrix;
  bool transposed;
};

FUNCTION TileA load_a_mk(threadgroup const bf16* from, int stride, int lane) {
  const uint2 upper = load_columns(from + row_of(lane, 0) * stride, lane);
  const uint2 lower = load_columns(from + row_of(lane, 1) * stride, lane);
  return {{upper.x, upper.y, lower.x, lower.y}};
}

FUNCTION TileA load_a_km(threadgroup const bf16* from, int stride, int lane) {
  TileA a;
  UNROLL for (int i = 0; i < 4; ++i) {
    a.pair[i] = unsigned(load_transposed(from, stride, lane, 2 * i)) |
                (unsigned(load_transposed(from, stride, lane, 2 * i + 1)) << 16);
  }
  return a;
}

FUNCTION TileB load_b_nk(threadgroup const bf16* from, int stride, int lane) {
  return {load_a_mk(from, stride, lane), true};
}

FUNCTION TileB load_b_kn(threadgroup const bf16* from, int stride, int lane) {
  return {load_a_mk(from, stride, lane), false};
}

FUNCTION TileA to_operand(thread const TileC& c, int /*lane*/) {
  TileA a;
  UNROLL for (int i = 0; i < 4; ++i) {
    a.pair[i] = unsigned(as_type<bf16>(bfloat(c.value[2 * i]))) |
                (unsigned(as_type<bf16>(bfloat(c.value[2 * i + 1]))) << 16);
  }
  return a;
}

FUNCTION bfloat element_of(thread const TileA& tile, int e) {
  return as_type<bfloat>(bf16(tile.pair[e / 2] >> (e % 2 * 16)));
}

template <bool kTransposed>
FUNCTION void multiply_tensors(thread TileC& first, thread TileC& second, thread const TileA& a,
                               thread const TileA& of_first, thread const TileA& of_second) {
  constexpr auto descriptor = mpp::tensor_ops::matmul2d_descriptor(
      16, 32, 16, false, kTransposed, /*relaxed precision, which concerns float factors*/ true,
      mpp::tensor_ops::matmul2d_descriptor::mode::multiply_accumulate);
  mpp::tensor_ops::matmul2d<descriptor, metal::execution_simdgroup> product;
  auto left = product.template get_left_input_cooperative_tensor<bfloat, bfloat, float>();
  auto right = product.template get_right_input_cooperative_tensor<bfloat, bfloat, float>();
  auto sums = product.template get_destination_cooperative_tensor<
      metal::remove_addrspace_t<decltype(left)>, metal::remove_addrspace_t<decltype(right)>, float>();
  UNROLL for (int e = 0; e < 8; ++e) {
    left[e] = element_of(a, e);
    right[e] = element_of(of_first, e);
    right[8 + e] = element_of(of_second, e);
    sums[e] = first.value[e];
    sums[8 + e] = second.value[e];
  }
  product.run(left, right, sums);
  UNROLL for (int e = 0; e < 8; ++e) {
    first.value[e] = sums[e];
    second.value[e] = sums[8 + e];
  }
}

#define HAS_TWO_TILES 1
FUNCTION void multiply_add_two(thread TileC& first, thread TileC& second, thread const TileA& a,
                               thread const TileB& of_first, thread const TileB& of_second) {
  if (of_first.transposed) return multiply_tensors<true>(first, second, a, of_first.matrix, of_second.matrix);
  multiply_tensors<false>(first, second, a, of_first.matrix, of_second.matrix);
}

// matmul2d refuses 16 x 16 x 16, so half of this product is wasted.
FUNCTION void multiply_add(thread TileC& c, thread const TileA& a, thread const TileB& b) {
  TileC unused = {};
  multiply_add_two(c, unused, a, b, b);
}
