#pragma once

#include "backend/gpu/launchers/launcher.h"
#include "base/integers.h"

// Grids for ops bound by memory, whose threads each take a run of eight values or whose groups each take a
// row.
namespace temper::gpu {

constexpr int kThreads = 256;

inline Dispatch over_threads(std::string_view file, std::string_view function, int64_t threads) {
  return {{file, function, kThreads}, {ceil_div(threads, kThreads)}, 64 * threads};
}

inline Dispatch over_vecs(std::string_view file, std::string_view function, const Tensor& shape) {
  return over_threads(file, function, shape.rows * ceil_div(shape.cols, 8));
}

// Narrow rows get a single wave of the widest kind.
inline Dispatch over_rows(std::string_view file, std::string_view function, const Tensor& shape) {
  return {{file, function, shape.cols <= 1024 ? 64 : kThreads}, {shape.rows}, 8 * shape.rows * shape.cols};
}

}  // namespace temper::gpu
