#pragma once

#include "ops/tensor.h"

namespace temper::gpu {

// As either(), for an op that has no other f32 tensor to lend: the kernel must not read the stand-in.
inline Tensor floats_or_unread(const Tensor& optional, Tensor stand_in) {
  stand_in.type = DType::kF32;
  return optional ? optional : stand_in;
}

}  // namespace temper::gpu
