#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <memory>
#include <numeric>
#include <span>
#include <string_view>
#include <vector>

#include "quant/dtype.h"
#include "quant/quantized.h"

namespace temper {

// A dense, row-major, read-only array in host memory: usually part of a mapped file, and so not aligned.
struct HostTensor {
  DType type = DType::kF32;
  std::vector<int64_t> shape;
  const void* data = nullptr;
  std::shared_ptr<const void> owner;  // keeps `data` alive; null where the caller does

  int64_t count() const { return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies()); }
  // The product of all extents but the last: a stack of matrices is laid out as one matrix.
  int64_t rows() const {
    return std::accumulate(shape.begin(), shape.end() - 1, int64_t{1}, std::multiplies());
  }
  int64_t bytes() const {
    return is_quantized(type) ? quantized_layout(type, rows(), shape.back()).bytes : count() * size_of(type);
  }

  std::string_view view() const { return {static_cast<const char*>(data), static_cast<size_t>(bytes())}; }

  std::vector<float> to_floats() const {
    std::vector<float> values(count());
    convert(type, data, DType::kF32, values.data(), count());
    return values;
  }

  // Gives the tensor memory of its own, which is not cleared, and returns that to be filled.
  char* allocate() {
    const std::shared_ptr<char[]> memory(new char[bytes()]);
    owner = memory;
    data = memory.get();
    return memory.get();
  }

  static HostTensor from_floats(std::vector<float> values, std::vector<int64_t> shape) {
    auto owner = std::make_shared<const std::vector<float>>(std::move(values));
    return {DType::kF32, std::move(shape), owner->data(), owner};
  }
};

inline bool all_finite(std::span<const float> values) {
  return std::all_of(values.begin(), values.end(), [](float value) { return std::isfinite(value); });
}

}  // namespace temper
