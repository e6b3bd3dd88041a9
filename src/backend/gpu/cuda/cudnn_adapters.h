#pragma once

#include <memory>

#include "backend/gpu/cuda/cudnn_attention.h"
#include "backend/gpu/driver.h"

namespace temper::gpu::cuda::cudnn {

// Where one call's things lie in its workspace, in bytes. Slots that are elsewhere have 0.
struct Places {
  Places(const AttentionShape& shape, int64_t tokens);

  int64_t table_stride;  // in elements, from one slot's offsets to the next one's
  std::array<int64_t, kSlots> of_slot{};
  int64_t of_plan = 0;
  int64_t end = 0;
};

// The most that the plan may ask for itself.
int64_t plan_bytes(const AttentionShape& shape);

// Our own small kernels, which go between an op on segments of any length and what cuDNN wants.
class Adapters {
 public:
  explicit Adapters(Driver& driver);  // builds them

  // Makes the counts and offsets, and moves the statistics of `tokens` tokens: to cuDNN's layout for the
  // backward pass, and otherwise from it.
  void translate(const ops::Attention& op, const AttentionShape& shape, BufferView workspace,
                 int64_t tokens) const;
  // The two matrices are bf16, and their rows are multiples of 16 bytes.
  void copy(const Tensor& from, const Tensor& to) const;

 private:
  Driver& driver_;
  std::shared_ptr<void> translate_, copy_;
};

}  // namespace temper::gpu::cuda::cudnn
