#include "backend/gpu/cuda/cudnn_layout.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/integers.h"

namespace temper::gpu::cuda::cudnn {
namespace {

constexpr int kThreads = 256;

struct TranslateParams {
  std::array<int64_t, kTokenSlots> strides;
  int64_t segments, table_stride, tokens, heads, our_stride, to_theirs;
};

constexpr std::string_view kTranslate = R"(
struct Params { long long strides[TOKEN_SLOTS], segments, table_stride, tokens, heads, our_stride, to_theirs; };

extern "C" __global__ void temper_translate(Params p, const int* segments, int* counts, long long* offsets,
                                            float* ours, float* theirs) {
  const long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (i < p.segments) counts[i] = segments[i + 1] - segments[i];
  if (i <= p.segments) {
    for (int slot = 0; slot < TOKEN_SLOTS; ++slot) offsets[slot * p.table_stride + i] = segments[i] * p.strides[slot];
  }
  if (i >= p.tokens * p.heads) return;
  float& our = ours[i % p.heads * p.our_stride + i / p.heads];
  if (p.to_theirs) theirs[i] = our; else our = theirs[i];
}
)";

// Sizes are in units of 16 bytes.
struct CopyParams {
  int64_t rows, cols, from_stride, to_stride;
};

constexpr std::string_view kCopy = R"(
struct Params { long long rows, cols, from_stride, to_stride; };

extern "C" __global__ void temper_copy(Params p, const int4* from, int4* to) {
  const long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x, row = i / p.cols, col = i % p.cols;
  if (row < p.rows) to[row * p.to_stride + col] = from[row * p.from_stride + col];
}
)";

KernelText text_of(const char* entry, std::string_view body) {
  return {entry,
          fmt::format("#define TOKEN_SLOTS {}\nextern \"C\" {{ __device__ unsigned group_bytes = 0; }}{}",
                      int{kTokenSlots}, body),
          kThreads};
}

BufferView within(BufferView workspace, int64_t offset) {
  return {workspace.buffer, workspace.offset + offset};
}

template <class Params>
void launch(Driver& driver, void* kernel, int64_t threads, const Params& params,
            const std::vector<BufferView>& buffers) {
  driver.launch(
      kernel,
      {{ceil_div(threads, kThreads)}, kThreads, std::as_bytes(std::span(&params, 1)), buffers, threads});
}

}  // namespace

Workspace::Workspace(const AttentionShape& shape, int64_t tokens)
    : table_stride(round_up(shape.segments + 1, 2)) {
  const auto take = [&](int64_t bytes) { return std::exchange(end, end + round_up(bytes, 256)); };
  const auto take_rows = [&](Slot slot, int64_t row_bytes) {
    of_slot[slot] = take((tokens + kBlockRows) * row_bytes);
  };
  const int64_t width = shape.heads * shape.head_size;

  of_plan = take(plan_bytes(shape));
  if (!shape.full) {
    of_slot[kQueryCounts] = of_slot[kKeyCounts] = take(shape.segments * 4);
    const int64_t table = take(kTokenSlots * table_stride * 8);
    for (int slot = 0; slot < kTokenSlots; ++slot) of_slot[kOffsets + slot] = table + slot * table_stride * 8;
    take_rows(kStatistics, shape.heads * 4);
  }
  if (!shape.backward) return;
  take_rows(kRowSums, shape.heads * 4);
  take_rows(kGradQSums, (shape.full ? width : shape.strides[kGradQ]) * 4);
  for (int slot = 0; slot < kTokenSlots; ++slot) {
    if (shape.staged[slot]) take_rows(static_cast<Slot>(slot), shape.strides[slot] * 2);
  }
  if (shape.full || shape.heads == shape.kv_heads) return;
  for (const Slot slot : {kGradKByHead, kGradVByHead}) take_rows(slot, width * 2);
}

// cuDNN 9.14 and 9.19 take under 20 KB plus 500 bytes a segment, beside the per-head gradients.
int64_t plan_bytes(const AttentionShape& shape) {
  const bool by_head = shape.full && shape.backward && shape.heads != shape.kv_heads;
  return 256 * kKiB + shape.segments * 4 * kKiB +
         (by_head ? 2 * shape.segments * shape.longest * shape.heads * shape.head_size * 2 : 0);
}

LayoutKernels::LayoutKernels(Driver& driver) : driver_(driver) {
  const std::vector<BuiltKernel> built =
      driver.build(std::array{text_of("temper_translate", kTranslate), text_of("temper_copy", kCopy)});
  for (const BuiltKernel& kernel : built) {
    if (!kernel.handle) throw Error(kernel.diagnostics);
  }
  translate_ = built[0].handle;
  copy_ = built[1].handle;
}

void LayoutKernels::copy(const Tensor& from, const Tensor& to) const {
  const CopyParams params{from.rows, from.cols / 8, from.stride / 8, to.stride / 8};
  launch(driver_, copy_.get(), params.rows * params.cols, params, {view_of(from), view_of(to)});
}

void LayoutKernels::translate(const ops::Attention& op, const AttentionShape& shape, BufferView workspace,
                              int64_t tokens) const {
  const Workspace layout(shape, op.q.rows);
  const TranslateParams params{shape.strides, shape.segments,        layout.table_stride, tokens,
                               shape.heads,   op.log_sum_exp.stride, shape.backward};
  launch(driver_, translate_.get(), std::max(tokens * shape.heads, shape.segments + 1), params,
         {view_of(op.segments), within(workspace, layout.of_slot[kQueryCounts]),
          within(workspace, layout.of_slot[kOffsets]), view_of(op.log_sum_exp),
          within(workspace, layout.of_slot[kStatistics])});
}

}  // namespace temper::gpu::cuda::cudnn
