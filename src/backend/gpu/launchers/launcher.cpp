#include "backend/gpu/launchers/launcher.h"

namespace temper::gpu {

void launch(Queue& queue, const ops::Op& op) {
  std::visit([&](const auto& each) { launch_op(queue, each); }, op);
}

}  // namespace temper::gpu
