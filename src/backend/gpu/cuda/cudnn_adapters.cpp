#include "backend/gpu/cuda/cudnn_adapters.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/integers.h"

namespace temper::gpu::cuda::cudnn {
namespace {

constexpr int kThreads = 256;

// Makes the counts and offsets, and moves the statistics of `tokens` tokens to cuDNN's layout or from it.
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

// Sizes are in runs of 16 bytes.
struct UnpackParams {
  int64_t tokens, width, k_stride, v_stride;
};

constexpr std::string_view kUnpack = R"(
struct Params { long long tokens, width, k_stride, v_stride; };

extern "C" __global__ void temper_unpack(Params p, const int4* packed_k, const int4* packed_v, int4* k, int4* v) {
  const long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x, row = i / p.width, col = i % p.width;
  if (row >= p.tokens) return;
  const int4 of_k = packed_k[i], of_v = packed_v[i];
  k[row * p.k_stride + col] = of_k;
  v[row * p.v_stride + col] = of_v;
}
)";

KernelText text_of(const char* entry, std::string_view body) {
  return {entry,
          fmt::format("#define TOKEN_SLOTS {}\nextern \"C\" {{ __device__ unsigned group_bytes = 0; }}{}",
                      int{kTokenSlots}, body),
          kThreads};
}

BufferView view_of(const Tensor& tensor) { return {tensor.buffer.get(), tensor.offset}; }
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

Places::Places(const AttentionShape& shape, int64_t tokens) : table_stride(round_up(shape.segments + 1, 2)) {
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
  if (!packs_gradients(shape)) return;
  for (const Slot slot : {kGradKByHead, kGradVByHead}) take_rows(slot, width * 2);
  for (const Slot slot : {kGradK, kGradV}) take_rows(slot, shape.strides[slot] * 2);
}

// Versions 9.14 and 9.19 take under 20 KB and 500 bytes a segment, beside the gradients by head.
int64_t plan_bytes(const AttentionShape& shape) {
  const bool by_head = shape.full && shape.backward && shape.heads != shape.kv_heads;
  return 256 * kKiB + shape.segments * 4 * kKiB +
         (by_head ? 2 * shape.segments * shape.longest * shape.heads * shape.head_size * 2 : 0);
}

bool packs_gradients(const AttentionShape& shape) {
  return shape.backward && !shape.full && shape.heads != shape.kv_heads;
}

Adapters::Adapters(Driver& driver) : driver_(driver) {
  const std::vector<BuiltKernel> built =
      driver.build(std::array{text_of("temper_translate", kTranslate), text_of("temper_unpack", kUnpack)});
  for (const BuiltKernel& kernel : built) {
    if (!kernel.handle) throw Error(kernel.diagnostics);
  }
  translate_ = built[0].handle;
  unpack_ = built[1].handle;
}

void Adapters::before(const ops::Attention& op, const AttentionShape& shape, BufferView workspace) const {
  if (!shape.full) translate(op, shape, workspace, shape.backward ? op.q.rows : 0);
}

void Adapters::after(const ops::Attention& op, const AttentionShape& shape, BufferView workspace) const {
  if (!shape.full) translate(op, shape, workspace, op.q.rows);
}

void Adapters::after(const ops::AttentionBackward& op, const AttentionShape& shape,
                     BufferView workspace) const {
  if (!packs_gradients(shape)) return;
  const Places places(shape, op.grad_k.rows);
  const UnpackParams params{op.grad_k.rows, op.grad_k.cols / 8, op.grad_k.stride / 8, op.grad_v.stride / 8};
  launch(driver_, unpack_.get(), params.tokens * params.width, params,
         {within(workspace, places.of_slot[kGradK]), within(workspace, places.of_slot[kGradV]),
          view_of(op.grad_k), view_of(op.grad_v)});
}

void Adapters::translate(const ops::Attention& op, const AttentionShape& shape, BufferView workspace,
                         int64_t tokens) const {
  const Places places(shape, op.q.rows);
  const TranslateParams params{shape.strides, shape.segments,        places.table_stride, tokens,
                               shape.heads,   op.log_sum_exp.stride, shape.backward};
  launch(driver_, translate_.get(), std::max(tokens * shape.heads, shape.segments + 1), params,
         {view_of(op.segments), within(workspace, places.of_slot[kQueryCounts]),
          within(workspace, places.of_slot[kOffsets]), view_of(op.log_sum_exp),
          within(workspace, places.of_slot[kStatistics])});
}

}  // namespace temper::gpu::cuda::cudnn
