#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "backend/gpu/driver.h"

namespace temper::gpu {

// A vendor's run-time compiler, set up for one chip. It needs no GPU.
struct Compiler {
  std::string name;  // with its version: "NVRTC 13.0"
  std::vector<std::string> options;
  // Gives the binary, or throws an Error that holds the compiler's log.
  std::function<std::string(const std::string& source)> compile;
  std::string advice_on_crash;  // what the user can do about it; may be empty
};

struct Compiled {
  std::string binary;       // empty on failure
  std::string diagnostics;  // the compiler's log, on failure
};

// Takes what it can from the disk cache, and compiles the rest in parallel. Each compilation has a child
// process to itself, since vendors' compilers can crash.
std::vector<Compiled> compile_all(const Compiler& compiler, std::span<const KernelText> texts);

}  // namespace temper::gpu
