#include <cmath>

#include "backend/gpu/kernels/params.h"
#include "backend/gpu/launchers/grids.h"
#include "backend/gpu/launchers/stand_in.h"

namespace temper::gpu {

void launch_op(Queue& queue, const ops::ScaleBiasCap& op) {
  const ScaleBiasCapParams params{op.x.rows, op.x.cols,  op.x.stride, static_cast<bool>(op.bias),
                                  op.scale,  op.soft_cap};
  queue.launch(over_vecs(KernelFile::kScaleBiasCap, "adjust", op.x), params,
               {out(op.x), in(floats_or_unread(op.bias, op.x))});
}

void launch_op(Queue& queue, const ops::Dropout& op) {
  const DropoutParams params{.rows = op.x.rows,
                             .cols = op.x.cols,
                             .x_stride = op.x.stride,
                             .out_stride = op.out.stride,
                             .stream = op.stream,
                             .threshold = static_cast<uint32_t>(std::ceil(op.probability * 0x1p32)),
                             .accumulate = op.accumulate,
                             .scale = 1 / (1 - op.probability)};
  queue.launch(over_vecs(KernelFile::kDropout, "dropout", op.x), params,
               {in(op.x), in(op.keys), out(op.out)});
}

}  // namespace temper::gpu
