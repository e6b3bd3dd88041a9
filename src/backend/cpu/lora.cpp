#include <algorithm>
#include <span>

#include "backend/cpu/rows.h"

namespace temper::cpu {
namespace {

using enum ops::Layout;

// MurmurHash3's finaliser.
constexpr uint32_t mix(uint32_t bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6bU;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35U;
  return bits ^ bits >> 16;
}

// `to` may be `from`.
void drop(const ops::DropoutMask& mask, int64_t row, const float* from, float* to, int64_t count) {
  const auto key = static_cast<uint32_t>(integers(mask.keys)[row]);
  const uint32_t factor = mix(key + mix(mask.stream)), threshold = mask.threshold();
  for (int64_t col = 0; col < count; ++col) {
    const uint32_t spread = static_cast<uint32_t>(col + 1) * 0x9e3779b9U;
    to[col] = factor * (spread ^ spread >> 15) + key < threshold ? 0 : from[col];
  }
}

// Calls visit(first row, those rows of mask(x)) until all have been visited.
template <class Visit>
void for_each_masked_chunk(Context& context, const Tensor& x, const ops::DropoutMask& mask,
                           const Visit& visit) {
  if (!mask.keys) return visit(0, x);
  for_each_chunk(context, x, [&](int64_t first, const Tensor& chunk) {
    for_each_row(context, chunk, [&](int64_t row) {
      drop(mask, first + row, floats(x, first + row), floats(chunk, row), x.cols);
    });
    visit(first, chunk);
  });
}

template <class Op>
void run_parts(const Op& op, Context& context) {
  for (int64_t i = 0; i < op.parts; ++i) run(op.part(i), context);
}

}  // namespace

void reserve_for(const ops::LoraDown& op, Context& context) { reserve_chunk(context, op.x); }
void reserve_for(const ops::LoraDownBackward& op, Context& context) { reserve_chunk(context, op.x); }
void reserve_for(const ops::DroppedProduct& op, Context& context) { reserve_chunk(context, op.out); }

// Arithmetic bounds LoRA's products here, not memory, so they are plain products.

void run(const ops::LoraDown& op, Context& context) {
  if (op.parts > 1) return run_parts(op, context);
  for_each_masked_chunk(context, op.x, op.lora.mask, [&](int64_t first, const Tensor& x) {
    run(
        ops::Matmul{
            .a = x, .b = op.lora.a, .out = op.lora.down.slice_rows(first, x.rows), .scale = op.lora.scale},
        context);
  });
}

void run(const ops::LoraDownBackward& op, Context& context) {
  if (op.parts > 1) return run_parts(op, context);
  for_each_masked_chunk(context, op.x, op.lora.mask, [&](int64_t first, const Tensor& x) {
    run(ops::Matmul{.layout = kTN,
                    .a = op.lora.grad_down.slice_rows(first, x.rows),
                    .b = x,
                    .out = op.lora.grad_a,
                    .accumulate = true},
        context);
  });
}

void run(const ops::LoraBackward& op, Context& context) {
  for (const auto& [grad_out, lora] : std::span(op.parts.data(), op.count())) {
    const auto& [b, down, grad_down, grad_b, scale] = lora;
    run(ops::Matmul{.layout = kNN, .a = grad_out, .b = b, .out = grad_down, .scale = scale}, context);
    run(ops::Matmul{.layout = kTN, .a = grad_out, .b = down, .out = grad_b, .accumulate = true}, context);
  }
}

void run(const ops::DroppedProduct& op, Context& context) {
  op.addend ? run(ops::Copy{op.addend, op.out}, context) : run(ops::Clear{op.out}, context);
  const int64_t rank = op.a.rows / op.parts;
  for (int64_t part = 0; part < op.parts; ++part) {
    const ops::DropoutMask mask = op.mask.later(part);
    for_each_chunk(context, op.out, [&](int64_t first, const Tensor& product) {
      run(ops::Matmul{.layout = kNN,
                      .a = op.grad_down.slice_rows(first, product.rows).slice_cols(part * rank, rank),
                      .b = op.a.slice_rows(part * rank, rank),
                      .out = product},
          context);
      for_each_row(context, product, [&](int64_t row) {
        float *const values = floats(product, row), *const out = floats(op.out, first + row);
        drop(mask, first + row, values, values, product.cols);
        row_kernels().add(values, out, out, product.cols);
      });
    });
  }
}

}  // namespace temper::cpu
