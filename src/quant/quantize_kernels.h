#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "quant/dtype.h"

// The inner loops of quantize(), for this processor's vectors. widen, nf4 and int8 work on whole blocks of
// 64 values.
namespace temper {

// Quantiles of the normal distribution, from the QLoRA paper.
constexpr std::array<float, 16> kNF4Values{
    -1.0F,      -0.6961928F, -0.52507305F, -0.3949175F, -0.28444138F, -0.18477343F, -0.091050036F, 0.0F,
    0.0795803F, 0.1609302F,  0.2461123F,   0.33791524F, 0.44070983F,  0.562617F,    0.72295684F,   1.0F};

template <size_t kCount>
constexpr std::array<float, kCount - 1> midpoints_of(const std::array<float, kCount>& values) {
  std::array<float, kCount - 1> midpoints{};
  for (size_t i = 0; i + 1 < kCount; ++i) midpoints[i] = (values[i] + values[i + 1]) / 2;
  return midpoints;
}

// The floor keeps the result finite, so that zeros times it stay zeros.
inline float reciprocal_of_scale(float scale) { return 1 / std::max(scale, 1e-38F); }

// GGUF's scales are searched for in 16 parts at once, each in its own lane.
constexpr int kSearchLanes = 16;
using SearchLanes = std::array<float, kSearchLanes>;

// code = (value + offset) * factor, kept within [low, high] and rounded
struct CodeRule {
  SearchLanes offset, factor;
  float low, high;
};

// Each lane's sums of its codes, of their squares, and of their products with the values.
struct CodeSums {
  SearchLanes codes, squares, products;
};

struct QuantizeKernels {
  // Floats at any alignment to f32. Returns their largest magnitude, which exceeds the type's largest number,
  // or is NaN, if any is not finite.
  float (*widen)(DType type, const void* from, int64_t blocks, float* to);
  // 32 bytes and a scale for each block. A value halfway between two entries takes the lower.
  void (*nf4)(const float* values, int64_t blocks, uint8_t* codes, float* scales);
  // Each value times `factor`, rounded to the nearest integer, ties to even.
  void (*int8)(const float* values, int64_t blocks, float factor, int8_t* codes);
  CodeSums (*round_lanes)(const SearchLanes* values, int count, const CodeRule& rule, SearchLanes* codes);
};

const QuantizeKernels& quantize_kernels();

}  // namespace temper
