#pragma once

#include <functional>
#include <ostream>

#include "backend/gpu/compile/compiler.h"
#include "compilers/checks.h"
#include "compilers/listing.h"

namespace temper {

// A chip, and a compiler whose output for it can be read.
struct Target {
  gpu::Chip chip;
  gpu::Prelude prelude;
  gpu::Compiler compiler;
  std::function<std::vector<Listing>(const std::vector<CompiledKernel>&)> listings_of;
};

// Each is an Error if the compiler is absent. `name` is as the runtime reports it.
Target hiprtc_target(std::string_view name);
Target clang_target(std::string_view name);  // clang 22, which is nearer to today's ROCm
// LLVM's IR of the Metal text, by clang 19 at -O2 with the stand-in headers of tests/msl. Apple's back end
// may merge some instructions. The size of group memory is in the field that AMD has for it.
Target apple_target(bool tensor_tiles);

}  // namespace temper
