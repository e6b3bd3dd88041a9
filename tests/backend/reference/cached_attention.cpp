#include "backend/reference/loops.h"

namespace temper::reference {

// The reference's Attention takes ranges in any order.
void run_op(const ops::CachedAttention& op) {
  run_op(ops::Attention{.q = op.q,
                        .k = op.keys,
                        .v = op.values,
                        .key_begin = op.key_begin,
                        .key_end = op.key_end,
                        .out = op.out,
                        .log_sum_exp = temporary(DType::kF32, op.heads(), op.q.rows),
                        .head_size = op.head_size,
                        .scale = op.scale,
                        .soft_cap = op.soft_cap});
}

}  // namespace temper::reference
