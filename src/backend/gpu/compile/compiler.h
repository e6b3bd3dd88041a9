#pragma once

#include <span>
#include <string>
#include <vector>

#include "backend/gpu/driver.h"

namespace temper::gpu {

// A vendor's run-time compiler, set up for one chip. It needs no GPU.
class Compiler {
 public:
  virtual ~Compiler() = default;

  virtual std::string name() const = 0;  // with its version: "NVRTC 13.0"
  virtual std::vector<std::string> options() const = 0;
  // Gives the binary, or throws an Error that holds the compiler's log.
  virtual std::string compile(const std::string& source) const = 0;
  // What the user can do if it crashes; may be empty.
  virtual std::string advice_on_crash() const { return ""; }
};

struct Compiled {
  std::string binary;       // empty on failure
  std::string diagnostics;  // the compiler's log, on failure
};

// Takes what it can from the disk cache, and compiles the rest in parallel. Each compilation has a child
// process to itself, since vendors' compilers can crash.
std::vector<Compiled> compile_all(const Compiler& compiler, std::span<const KernelText> texts);

}  // namespace temper::gpu
