#include "backend/gpu/metal/metal.h"
#include "base/error.h"

namespace temper::gpu::metal {

Survey survey() { return {.problem = "Metal needs macOS"}; }
std::unique_ptr<Driver> open(int /*index*/) { fail("Metal needs macOS"); }

}  // namespace temper::gpu::metal
