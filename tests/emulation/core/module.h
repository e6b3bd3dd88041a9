#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "emulation/core/device.h"

// Kernel text, compiled by the host's clang to a shared object whose bytes stand in for the vendor's binary.
// It is clang because g++ cannot be told that a barrier's call must be neither copied nor merged.
namespace temper::emulator {

struct CompileOptions {
  std::string prefix;                  // a header that comes first, such as "emulation/cuda/prefix.h"
  std::vector<std::string> flags;      // for clang, after the emulator's own: "-DX=1", "-std=c++17"
  std::vector<std::string> libraries;  // paths of the shared libraries that hold the vendor's models
};

// Gives the binary, or throws an Error that holds the compiler's log. The language is C++14 without headers,
// `_Pragma` does nothing, and a misaligned access traps.
std::string compile(const std::string& source, const CompileOptions& options);

// For CUDA and HIP. Gives each `__global__ void [__launch_bounds__(N)] name(...) {` an EMULATOR_ENTRY_POINT,
// and makes each `[extern] __shared__ Type name[[]];` the group's memory, of which a kernel may so have one.
// It works inside macros, and keeps line numbers.
std::string rewrite_kernel_syntax(const std::string& source);

class Module {
 public:
  // Throws an Error unless `image` is what compile() gave. The image holds its own length.
  explicit Module(const void* image);
  ~Module();
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;

  const EntryPoint* entry_point(const std::string& name) const;  // null if there is none
  std::span<std::byte> variable(const std::string& name) const;  // an extern "C" one; empty if there is none

 private:
  void* handle_ = nullptr;
};

}  // namespace temper::emulator
