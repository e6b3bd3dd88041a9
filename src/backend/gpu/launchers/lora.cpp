#include "backend/gpu/launchers/launcher.h"
#include "base/error.h"

namespace temper::gpu {

void launch_op(Queue&, const ops::LoraBackward&) { fail("no kernel yet"); }

}  // namespace temper::gpu
