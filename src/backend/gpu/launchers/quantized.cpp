#include "backend/gpu/launchers/launcher.h"
#include "base/error.h"

namespace temper::gpu {

void launch_dequantize(Queue&, const ops::Copy&) { fail("no kernel yet"); }

}  // namespace temper::gpu
