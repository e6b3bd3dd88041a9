#include "backend/gpu/kernels/fp8.h"

#include "backend/gpu/kernels/matmul.h"
#include "backend/gpu/launchers/matmul.h"

namespace temper::gpu {

void launch_op(Queue& queue, const ops::RoundToFp8& op) {
  Dispatch dispatch = over_rows("fp8.h", "round_rows", op.x);
  if (op.transposes) {
    dispatch.kernel = {"fp8.h", "round_columns", kThreads};
    dispatch.grid = {ceil_div(op.x.cols, kRoundedColumns)};
  } else {
    dispatch.kernel.constants = {{"VECS_PER_THREAD", ceil_div(op.x.cols / 8, dispatch.kernel.threads)}};
  }
  dispatch.kernel.constants.push_back({"ROUNDS_TO_FP8", 1});
  queue.launch(
      dispatch,
      RoundParams{op.x.stride, op.out.words.stride, static_cast<int>(op.x.rows), static_cast<int>(op.x.cols)},
      {in(op.x), out(op.out.words), out(op.out.scales)});
}

// Without FP8 tiles it is far slower than bf16, and no plan uses it.
void launch_op(Queue& queue, const ops::Fp8Matmul& op) {
  Queue own = queue;
  own.plain_tiles |= !queue.chip.fp8_tiles;
  const MatmulShape& shape = matmul_shapes(queue.chip, MatmulKind::kLarge, own.plain_tiles).front();
  KernelSpec kernel{"fp8_matmul.h", "fp8_matmul", shape.waves_m * shape.waves_n * queue.chip.wave,
                    matmul_constants(shape, ops::Layout::kNT, DType::kBF16)};
  kernel.constants.push_back({"FP8", 1});
  const MatmulParams params{.a_stride = 2 * op.a.words.stride,
                            .b_stride = 2 * op.b.words.stride,
                            .out_stride = op.out.stride,
                            .m = static_cast<int>(op.out.rows),
                            .n = static_cast<int>(op.out.cols),
                            .k = static_cast<int>(op.a.width() / 2),
                            .splits = 1,
                            .accumulate = op.accumulate,
                            .scale = 1};
  own.launch({kernel, {blocks_of(op.out, shape)}, op.out.rows * op.out.cols * params.k}, params,
             {in(op.a.words), in(op.a.scales), in(op.b.words), in(op.b.scales), out(op.out)});
}

}  // namespace temper::gpu
