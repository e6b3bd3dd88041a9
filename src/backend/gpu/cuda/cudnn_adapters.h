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

// Whether kGradK and kGradV are in the workspace, packed. Were they slices of a wider matrix, the gradients
// by head would be as many times larger.
bool packs_gradients(const AttentionShape& shape);

// Our own small kernels, which go between an op on segments of any length and what cuDNN wants.
class Adapters {
 public:
  explicit Adapters(Driver& driver);  // builds them

  void before(const ops::Attention& op, const AttentionShape& shape, BufferView workspace) const;
  void after(const ops::Attention& op, const AttentionShape& shape, BufferView workspace) const;
  void after(const ops::AttentionBackward& op, const AttentionShape& shape, BufferView workspace) const;

 private:
  void translate(const ops::Attention& op, const AttentionShape& shape, BufferView workspace,
                 int64_t tokens) const;

  Driver& driver_;
  std::shared_ptr<void> translate_, unpack_;
};

}  // namespace temper::gpu::cuda::cudnn
