#pragma once

#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "backend/gpu/driver.h"

namespace temper::gpu {

struct Constant {
  std::string_view name;
  int64_t value;
  bool operator==(const Constant&) const = default;
  bool operator<(const Constant& other) const {
    return std::tie(name, value) < std::tie(other.name, other.value);
  }
};

struct BufferType {
  DType type;
  bool written;
  auto operator<=>(const BufferType&) const = default;
};

// Everything that a kernel is specialised by. Counts that change from step to step are never among it.
struct KernelSpec {
  std::string_view file;  // in kernels/: "norm.h"
  std::string_view function;
  int threads;
  std::vector<Constant> constants;
  // Queue::launch fills these in.
  std::vector<BufferType> buffers;
  bool plain_tiles = false;

  // Xcode 15's vectors have no <=>.
  auto key() const { return std::tie(function, file, threads, constants, buffers, plain_tiles); }
  bool operator==(const KernelSpec& other) const { return key() == other.key(); }
  bool operator<(const KernelSpec& other) const { return key() < other.key(); }
};

// Whether the kernel multiplies on tiles, which is whether its file includes them.
bool uses_tiles(const KernelSpec& spec);

// The prelude, common.h, the kernel's file with its includes expanded, and the entry point.
KernelText kernel_text(const KernelSpec& spec, const Chip& chip, const Prelude& prelude);

std::string describe(const KernelSpec& spec);  // "attention (HEAD_SIZE=64, ...)"

}  // namespace temper::gpu
