#pragma once

#include "backend/gpu/launchers/launcher.h"

namespace temper::gpu {

void launch_with_lora(Queue& queue, const ops::SwiGlu& op);
// Works in place: grad_gate and grad_up must hold the values of gate and up.
void launch_with_lora(Queue& queue, const ops::SwiGluBackward& op);

}  // namespace temper::gpu
