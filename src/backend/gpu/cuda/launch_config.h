#pragma once

#include <array>

// CUlaunchAttribute and CUlaunchConfig, for cuLaunchKernelEx.
namespace temper::gpu::cuda {

constexpr int kProgrammaticStreamSerialization = 6;

struct LaunchAttribute {
  int id;
  alignas(8) std::array<int, 16> value;
};

struct LaunchConfig {
  std::array<unsigned, 3> grid, block;
  unsigned group_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

}  // namespace temper::gpu::cuda
