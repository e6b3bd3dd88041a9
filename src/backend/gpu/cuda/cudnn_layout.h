#pragma once

#include <memory>

#include "backend/gpu/cuda/cudnn_attention.h"
#include "backend/gpu/driver.h"

namespace temper::gpu::cuda::cudnn {

// Byte offsets in one call's workspace. A slot that lies elsewhere has 0.
struct Workspace {
  Workspace(const AttentionShape& shape, int64_t tokens);

  int64_t table_stride;  // in elements, from one slot's offsets to the next one's
  std::array<int64_t, kSlots> of_slot{};
  int64_t of_plan = 0;
  int64_t end = 0;
};

// The most workspace that cuDNN's plan may ask for.
int64_t plan_bytes(const AttentionShape& shape);

// Small kernels that convert between an op's layout and cuDNN's.
class LayoutKernels {
 public:
  explicit LayoutKernels(Driver& driver);

  // Writes the segments' lengths and offsets, and transposes `tokens` tokens of log_sum_exp: into cuDNN's
  // layout for the backward pass, and otherwise out of it.
  void translate(const ops::Attention& op, const AttentionShape& shape, BufferView workspace,
                 int64_t tokens) const;
  // Copies bf16 rows that are multiples of 16 bytes.
  void copy(const Tensor& from, const Tensor& to) const;

 private:
  Driver& driver_;
  std::shared_ptr<void> translate_, copy_;
};

}  // namespace temper::gpu::cuda::cudnn
