#include <algorithm>

#include "backend/gpu/kernels/matrix_params.h"
#include "backend/gpu/launchers/launcher.h"
#include "backend/gpu/shapes.h"
#include "base/integers.h"

namespace temper::gpu {
namespace {

// A part of k shorter than this many steps costs more in partial results than it gains.
constexpr int64_t kMinStepsPerSplit = 4;

MatmulKind kind_of(const Tensor& out) {
  if (out.cols <= 64) return MatmulKind::kFewColumns;
  return out.rows <= 64 ? MatmulKind::kFewRows : MatmulKind::kLarge;
}

KernelSpec kernel_for(const ops::Matmul& op, const MatmulShape& shape, int wave) {
  return {KernelFile::kMatmul,
          "matmul",
          shape.waves_m * shape.waves_n * wave,
          {{"BLOCK_M", shape.block_m},
           {"BLOCK_N", shape.block_n},
           {"BLOCK_K", shape.block_k},
           {"WAVES_M", shape.waves_m},
           {"WAVES_N", shape.waves_n},
           {"STAGES", shape.stages},
           {"A_K_FIRST", op.layout == ops::Layout::kTN},
           {"B_K_FIRST", op.layout != ops::Layout::kNT}}};
}

// Room for the partial results of as many groups as any kind of product is split into, on either kind of
// tile.
Tensor partials_for(Queue& queue) {
  int64_t floats = 0;
  for (const MatmulKind kind : {MatmulKind::kLarge, MatmulKind::kFewRows, MatmulKind::kFewColumns}) {
    for (const bool plain_tiles : {false, true}) {
      const MatmulShape shape = matmul_shape(queue.chip(), kind, plain_tiles);
      floats = std::max(floats, int64_t{shape.groups_per_unit} * shape.block_m * shape.block_n);
    }
  }
  return queue.scratch(DType::kF32, 1, floats * queue.chip().compute_units);
}

}  // namespace

void launch_op(Queue& queue, const ops::Matmul& op) {
  const Chip& chip = queue.chip();
  const MatmulShape shape = matmul_shape(chip, kind_of(op.out), queue.plain_tiles());
  const int64_t m = op.out.rows;
  const int64_t n = op.out.cols;
  const int64_t blocks = ceil_div(m, shape.block_m) * ceil_div(n, shape.block_n);
  const int64_t steps = ceil_div(op.depth(), shape.block_k) + ceil_div(op.extra_depth(), shape.block_k);
  const int64_t splits = std::max<int64_t>(
      1, std::min(int64_t{shape.groups_per_unit} * chip.compute_units / blocks, steps / kMinStepsPerSplit));

  Tensor partials = partials_for(queue);
  partials.stride = round_up(n, kRowAlignment);
  const MatmulParams params{.a_stride = op.a.stride,
                            .b_stride = op.b.stride,
                            .extra_a_stride = op.extra_a.stride,
                            .extra_b_stride = op.extra_b.stride,
                            .out_stride = op.out.stride,
                            .partial_stride = partials.stride,
                            .m = static_cast<int>(m),
                            .n = static_cast<int>(n),
                            .k = static_cast<int>(op.depth()),
                            .extra_k = static_cast<int>(op.extra_depth()),
                            .splits = static_cast<int>(splits),
                            .accumulate = op.accumulate,
                            .scale = op.scale};
  queue.launch({kernel_for(op, shape, chip.wave), {blocks, splits}, m * n * steps * shape.block_k}, params,
               {in(op.a), in(op.b), in(either(op.extra_a, op.a)), in(either(op.extra_b, op.b)), out(op.out),
                out(partials)});
  launch_sum_of_slices(queue, {partials, op.out, op.accumulate}, splits > 1 ? splits : 0, op.scale);
}

}  // namespace temper::gpu
