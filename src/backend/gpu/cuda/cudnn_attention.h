#pragma once

#include <array>

#include "backend/gpu/cuda/cudnn_graph.h"

// Attention, spelt out in exactly the operations that cuDNN recognises and fuses into one kernel.
namespace temper::gpu::cuda::cudnn {

constexpr int64_t kBlockRows = 128;  // cuDNN's kernels take tokens in blocks of up to this many

enum Slot {
  // A row for each token.
  kQ,
  kK,
  kV,
  kOut,
  kStatistics,  // log_sum_exp: as the op has it for full segments, and otherwise transposed, [n, heads]
  kGradOut,
  kGradQ,
  kGradK,
  kGradV,
  kTokenSlots,

  // Scratch with a row for each token. cuDNN ignores its strides and offsets, and uses the named slot's.
  kRowSums = kTokenSlots,  // f32, laid out as kStatistics: the sums of grad_out * out
  kGradQSums,              // f32, laid out as kGradQ
  // Per query head, before each group is summed. The strides are kGradK's and kGradV's times the group size.
  kGradKByHead,
  kGradVByHead,

  kOffsets,                               // plus a token slot: i64 [segments + 1], in elements
  kQueryCounts = kOffsets + kTokenSlots,  // i32 [segments]
  kKeyCounts,
  // Floats on the host.
  kScale,
  kOne,
  kBeyondSegment,  // -infinity
  kInFuture,       // -infinity
  kBeforeWindow,   // -infinity
  kWindow,
  kSlots
};

struct AttentionShape {
  bool backward;
  bool causal;
  bool windowed;
  // Whether every segment has `longest` tokens. If so, there are no offsets or counts, kRowSums and
  // kGradQSums are packed, and the per-head gradients are in the plan's workspace.
  bool full;
  int64_t segments, longest, heads, kv_heads, head_size;
  // Elements from token to token; for kStatistics of full segments, from head to head.
  std::array<int64_t, kTokenSlots> strides;
  // Whether cuDNN works on a copy in the workspace, since the op's own tensor has another stride.
  std::array<bool, kTokenSlots> staged;

  bool operator==(const AttentionShape&) const = default;
};

Graph attention_graph(const Api& api, const AttentionShape& shape);

}  // namespace temper::gpu::cuda::cudnn
