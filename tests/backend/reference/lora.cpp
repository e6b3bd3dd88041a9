#include "backend/reference/loops.h"

namespace temper::reference {

double kept(const ops::DropoutMask& mask, int64_t row, int64_t col) {
  if (!mask.keys) return 1;
  const auto mix = [](uint32_t x) {
    x = (x ^ (x >> 16)) * 0x85ebca6bU;
    x = (x ^ (x >> 13)) * 0xc2b2ae35U;
    return x ^ (x >> 16);
  };
  const uint32_t of_row = mix(static_cast<uint32_t>(integer(mask.keys, row)) + mix(mask.stream));
  const uint32_t hash = mix(of_row + static_cast<uint32_t>(col / 2));
  return (col % 2 == 0 ? hash % 65536 : hash / 65536) < std::round(mask.probability * 65536.0) ? 0 : 1;
}

void run_op(const ops::LoraDown& op) {
  const ops::LoraInput& lora = op.lora;
  assign(lora.down, [&](int64_t r, int64_t j) {
    return lora.scale * sum(op.x.cols, [&](int64_t c) {
             return kept(lora.mask, r, c) * get(op.x, r, c) * get(lora.a, j, c);
           });
  });
}

void run_op(const ops::LoraDownBackward& op) {
  const ops::LoraInputGradient& lora = op.lora;
  assign(lora.grad_a, [&](int64_t j, int64_t c) {
    return get(lora.grad_a, j, c) + sum(op.x.rows, [&](int64_t r) {
             return get(lora.grad_down, r, j) * kept(lora.mask, r, c) * get(op.x, r, c);
           });
  });
}

void run_op(const ops::DroppedProduct& op) {
  assign(op.out, [&](int64_t r, int64_t c) {
    double total = op.addend ? get(op.addend, r, c) : 0;
    int64_t first = 0;
    for (const auto& [rank, stream] : op.parts) {
      total += kept({op.mask.keys, op.mask.probability, stream}, r, c) * sum(rank, [&](int64_t j) {
                 return get(op.grad_down, r, first + j) * get(op.a, first + j, c);
               });
      first += rank;
    }
    return total;
  });
}

// An absent product, as in SwiGluBackward, has no elements to assign.
void run_op(const ops::LoraBackward& op) {
  const Tensor& dy = op.grad_out;
  const ops::LoraOutputGradient& lora = op.lora;
  assign(lora.grad_down, [&](int64_t r, int64_t j) {
    return lora.scale * sum(dy.cols, [&](int64_t c) { return get(dy, r, c) * get(lora.b, c, j); });
  });
  assign(lora.grad_b, [&](int64_t c, int64_t j) {
    return get(lora.grad_b, c, j) +
           sum(dy.rows, [&](int64_t r) { return get(dy, r, c) * get(lora.down, r, j); });
  });
}

}  // namespace temper::reference
