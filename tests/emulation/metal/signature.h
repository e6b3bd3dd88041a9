#pragma once

#include "emulation/core/device.h"

// Shared by compiled kernels, which are C++14, and the stand-in Metal.
namespace temper {
namespace emulator {

constexpr int kBufferSlots = 31;

struct Slot {
  unsigned bytes;  // the least that must be bound; 0 if the kernel does not use the slot
  unsigned alignment;
};

struct Signature {
  EntryPoint entry;  // its arguments are the addresses bound to the slots
  unsigned group_bytes;
  Slot slots[kBufferSlots];
};

// A lane's elements of the three operands of simdgroup_multiply_accumulate. The result replaces c.
struct MatrixElements {
  float a[2], b[2], c[2];
};

void multiply_accumulate(void* const* deposits, int lanes);  // a Model over MatrixElements

// A lane's elements of the cooperative tensors of a matmul2d of 16 x 32 x 16. The result replaces `sums`.
struct TensorElements {
  float left[8], right[16], sums[16];
  bool transposes_right;
};

void multiply_tensors(void* const* deposits, int lanes);  // a Model over TensorElements

// Chooses the lane layout that Apple's GPUs have, or another, in which lanes run along the rows.
void use_apples_lane_layout(bool apples);

}  // namespace emulator
}  // namespace temper
