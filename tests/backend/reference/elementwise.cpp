#include "backend/reference/loops.h"

namespace temper::reference {
namespace {

uint32_t murmur_mix(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bU;
  x = (x ^ (x >> 13)) * 0xc2b2ae35U;
  return x ^ (x >> 16);
}

}  // namespace

void run_op(const ops::ScaleBiasCap& op) {
  assign(op.x, [&](int64_t r, int64_t c) {
    return capped(op.scale * get(op.x, r, c) + (op.bias ? get(op.bias, 0, c) : 0), op.soft_cap);
  });
}

void run_op(const ops::Dropout& op) {
  assign(op.out, [&](int64_t r, int64_t c) {
    const uint32_t of_row = murmur_mix(static_cast<uint32_t>(integer(op.keys, r)) + murmur_mix(op.stream));
    const bool dropped = murmur_mix(of_row + static_cast<uint32_t>(c)) < op.probability * 0x1p32;
    return (dropped ? 0 : get(op.x, r, c) / (1.0 - op.probability)) + (op.accumulate ? get(op.out, r, c) : 0);
  });
}

void run_op(const ops::Activate& op) {
  assign(op.out, [&](int64_t r, int64_t c) {
    return get(op.x, r, c) * gate_factor(op.activation, op.sharpness * get(op.x, r, c));
  });
}

void run_op(const ops::ActivateBackward& op) {
  assign(op.grad_x, [&](int64_t r, int64_t c) {
    return get(op.grad_out, r, c) * slope(op.activation, get(op.x, r, c));
  });
}

}  // namespace temper::reference
