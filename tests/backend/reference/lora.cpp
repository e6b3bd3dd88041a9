#include "backend/reference/loops.h"

namespace temper::reference {

double kept(const ops::DropoutMask& mask, int64_t row, int64_t col) {
  if (!mask.keys) return 1;
  const auto mix = [](uint32_t x) {
    x = (x ^ (x >> 16)) * 0x85ebca6bU;
    x = (x ^ (x >> 13)) * 0xc2b2ae35U;
    return x ^ (x >> 16);
  };
  const auto key = static_cast<uint32_t>(integer(mask.keys, row));
  const auto m = static_cast<uint32_t>((col + 1) * 0x9e3779b9);
  const uint32_t hash = mix(key + mix(mask.stream)) * (m ^ (m >> 15)) + key;
  return hash < std::floor(mask.probability * 0x1p32) ? 0 : 1;
}

void run_op(const ops::LoraDown& op) {
  const ops::LoraInput& lora = op.lora;
  assign(lora.down, [&](int64_t r, int64_t j) {
    return lora.scale * sum(op.x.cols, [&](int64_t c) {
             return kept(lora.mask.later(j * op.parts / lora.a.rows), r, c) * get(op.x, r, c) *
                    get(lora.a, j, c);
           });
  });
}

void run_op(const ops::LoraDownBackward& op) {
  const ops::LoraInputGradient& lora = op.lora;
  assign(lora.grad_a, [&](int64_t j, int64_t c) {
    return get(lora.grad_a, j, c) + sum(op.x.rows, [&](int64_t r) {
             return get(lora.grad_down, r, j) * kept(lora.mask.later(j * op.parts / lora.grad_a.rows), r, c) *
                    get(op.x, r, c);
           });
  });
}

void run_op(const ops::DroppedProduct& op) {
  assign(op.out, [&](int64_t r, int64_t c) {
    return (op.addend ? get(op.addend, r, c) : 0) + sum(op.a.rows, [&](int64_t j) {
             return kept(op.mask.later(j * op.parts / op.a.rows), r, c) * get(op.grad_down, r, j) *
                    get(op.a, j, c);
           });
  });
}

// An absent product, as in SwiGluBackward, has no elements to assign.
void run_op(const ops::LoraBackward& op) {
  for (size_t i = 0; i < op.count(); ++i) {
    const Tensor& dy = op.parts[i].grad_out;
    const ops::LoraOutputGradient& lora = op.parts[i].lora;
    assign(lora.grad_down, [&](int64_t r, int64_t j) {
      return lora.scale * sum(dy.cols, [&](int64_t c) { return get(dy, r, c) * get(lora.b, c, j); });
    });
    assign(lora.grad_b, [&](int64_t c, int64_t j) {
      return get(lora.grad_b, c, j) +
             sum(dy.rows, [&](int64_t r) { return get(dy, r, c) * get(lora.down, r, j); });
    });
  }
}

}  // namespace temper::reference
