#include "backend/reference/loops.h"

namespace temper::reference {
namespace {

uint32_t murmur_mix(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bU;
  x = (x ^ (x >> 13)) * 0xc2b2ae35U;
  return x ^ (x >> 16);
}

template <class Op>
double swiglu(const Op& op, int64_t r, int64_t c) {
  const double gate = get(op.gate, r, c);
  return rounded(op.gate.type, gate * gate_factor(op.activation, gate) * get(op.up, r, c));
}

// An absent rider has no elements to assign.
void run_lora(const ops::LoraOutputGradient& lora, const Tensor& dy) {
  assign(lora.grad_down, [&](int64_t r, int64_t j) {
    return lora.scale * sum(dy.cols, [&](int64_t c) { return get(dy, r, c) * get(lora.b, c, j); });
  });
  assign(lora.grad_b, [&](int64_t c, int64_t j) {
    return get(lora.grad_b, c, j) +
           sum(dy.rows, [&](int64_t r) { return get(dy, r, c) * get(lora.down, r, j); });
  });
}

}  // namespace

void run_op(const ops::RmsNorm& op) {
  if (op.residual)
    assign(op.sum, [&](int64_t r, int64_t c) { return get(op.x, r, c) + get(op.residual, r, c); });
  const Tensor& s = op.residual ? op.sum : op.x;
  for (int64_t r = 0; r < s.rows; ++r) {
    const double root = rms(s, r, op.epsilon);
    for (int64_t c = 0; c < s.cols; ++c) set(op.out, r, c, get(s, r, c) / root * get(op.weight, 0, c));
  }
}

void run_op(const ops::RmsNormBackward& op) {
  const int64_t width = op.sum.cols;
  for (int64_t r = 0; r < op.sum.rows; ++r) {
    const double root = rms(op.sum, r, op.epsilon);
    const auto grad_normed = [&](int64_t c) { return get(op.grad_out, r, c) * get(op.weight, 0, c); };
    const double grad_root =
        sum(width, [&](int64_t c) { return -grad_normed(c) * get(op.sum, r, c) / (root * root); });
    for (int64_t c = 0; c < width; ++c) {
      const double others = op.grad_sum ? get(op.grad_sum, r, c) : 0;
      set(op.grad_x, r, c, grad_normed(c) / root + grad_root * get(op.sum, r, c) / (width * root) + others);
    }
  }
}

void run_op(const ops::Rope& op) {
  const int64_t pairs = op.table.cols / 2;
  const bool halves = op.pairing == ops::Pairing::kHalves;
  for (int64_t r = 0; r < op.x.rows; ++r) {
    for (int64_t head = 0; head < op.x.cols; head += op.head_size) {
      for (int64_t i = 0; i < pairs; ++i) {
        const double cos = get(op.table, integer(op.positions, r), i);
        const double sin = get(op.table, integer(op.positions, r), pairs + i) * (op.inverse ? -1 : 1);
        const int64_t first = head + (halves ? i : 2 * i), second = first + (halves ? pairs : 1);
        const double u = get(op.x, r, first), v = get(op.x, r, second);
        set(op.x, r, first, u * cos - v * sin);
        set(op.x, r, second, v * cos + u * sin);
      }
    }
  }
}

void run_op(const ops::HeadNorm& op) {
  for (int64_t col = 0; col < op.x.cols; col += op.weight.cols) {
    const auto head = [&](const Tensor& t) { return t.slice_cols(col, op.weight.cols); };
    run_op(ops::RmsNorm{.x = head(op.x), .weight = op.weight, .out = head(op.out), .epsilon = op.epsilon});
  }
}

void run_op(const ops::HeadNormBackward& op) {
  for (int64_t col = 0; col < op.x.cols; col += op.weight.cols) {
    const auto head = [&](const Tensor& t) { return t.slice_cols(col, op.weight.cols); };
    run_op(ops::RmsNormBackward{head(op.x), op.weight, head(op.grad_out), {}, head(op.grad_x), op.epsilon});
  }
}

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

void run_op(const ops::LoraBackward& op) { run_lora(op.lora, op.grad_out); }

void run_op(const ops::SwiGlu& op) {
  assign(op.out, [&](int64_t r, int64_t c) { return swiglu(op, r, c); });
  const ops::LoraInput& lora = op.out_lora;
  assign(lora.down, [&](int64_t r, int64_t j) {
    return lora.scale * sum(op.out.cols, [&](int64_t c) { return get(op.out, r, c) * get(lora.a, j, c); });
  });
}

void run_op(const ops::SwiGluBackward& op) {
  Sums out(op.gate);
  assign(op.grad_gate, [&](int64_t r, int64_t c) {
    const double gate = get(op.gate, r, c), up = get(op.up, r, c), grad = get(op.grad_out, r, c);
    out(r, c) = swiglu(op, r, c);
    set(op.grad_up, r, c, grad * gate * gate_factor(op.activation, gate));
    return grad * up * slope(op.activation, gate);
  });
  const ops::LoraInputGradient& lora = op.out_lora;
  assign(lora.grad_a, [&](int64_t j, int64_t c) {
    return get(lora.grad_a, j, c) +
           sum(lora.grad_down.rows, [&](int64_t r) { return get(lora.grad_down, r, j) * out(r, c); });
  });
  run_lora(op.gate_lora, op.grad_gate);
  run_lora(op.up_lora, op.grad_up);
}

}  // namespace temper::reference
