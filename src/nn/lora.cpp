#include "nn/lora.h"

#include "base/integers.h"

namespace temper::nn {
namespace {

// Up to this many rows, a product is bound by reading the weight, so one that is quantised is best read as it
// is. GPUs change kernels at the same count, so the largest and the smallest batch still ask for them all.
constexpr int64_t kFewRows = 64;
// Tensor cores read fastest from rows that start on 128 bytes.
constexpr int64_t kAugmentedAlignment = 64;

bool has_room_for_lora(const Linear& layer) {
  return layer.augmented.rows >= layer.out() + layer.lora.rank();
}

Tensor b_block(const Linear& layer, const Tensor& augmented) {
  return augmented.slice_rows(0, layer.out())
      .slice_cols(round_up(layer.in(), kRowAlignment), layer.lora.rank());
}

// Each B lies beside its own projection, and the rest of the block stays zero.
void put_b(Backend& backend, const Linear& layer, const Tensor& block) {
  for (const auto& [name, weight, columns, lora] : layer.projections) {
    if (lora)
      backend.run(
          ops::Copy{lora->b.working, lora->stacked.of(block).slice_rows(columns.first, columns.count)});
  }
}

ops::Dropout dropout_of(const Tape& tape, const Linear& layer, const Lora& lora, const Tensor& x,
                        const Tensor& out, bool accumulate = false) {
  return {x, tape.layout().dropout_keys, out, layer.lora.dropout, lora.dropout_stream, accumulate};
}

ops::Matmul add_transposed_product(const Tensor& a, const Tensor& b, const Tensor& sum) {
  return {.layout = ops::Layout::kTN, .a = a, .b = b, .out = sum, .accumulate = true};
}

}  // namespace

Tensor lora_down(Tape& tape, const Linear& layer, const Tensor& x) {
  const StackedLora& all = layer.lora;
  if (all.rank() == 0) return {};
  Tensor down = tape.beside(x, all.rank());
  if (!all.drops(tape)) {
    tape.run(ops::Matmul{.a = x, .b = all.a.working, .out = down, .scale = all.scale});
    return down;
  }
  const Tensor dropped = tape.like(x);
  for (const auto& [name, weight, columns, lora] : layer.projections) {
    if (!lora) continue;
    tape.run(dropout_of(tape, layer, *lora, x, dropped));
    tape.run(ops::Matmul{
        .a = dropped, .b = all.a_of(*lora).working, .out = lora->stacked.of(down), .scale = all.scale});
  }
  return down;
}

ops::LoraOutputGradient fused_up_backward(const Linear& layer, const Lora& lora, const Tensor& down,
                                          const Tensor& grad_down) {
  return {lora.b.working, lora.stacked.of(down), lora.stacked.of(grad_down), lora.b.grad, layer.lora.scale};
}

Tensor lora_up_backward(Tape& tape, const Linear& layer, const Tensor& down, const Tensor& dy) {
  if (!down) return {};
  Tensor grad_down = tape.beside(dy, down.cols);
  for (const auto& [name, weight, columns, lora] : layer.projections) {
    if (!lora) continue;
    if (lora->stacked.count <= ops::kMaxFusedRank) {
      tape.run(ops::LoraBackward{columns.of(dy), fused_up_backward(layer, *lora, down, grad_down)});
      continue;
    }
    tape.run(ops::Matmul{.layout = ops::Layout::kNN,
                         .a = columns.of(dy),
                         .b = lora->b.working,
                         .out = lora->stacked.of(grad_down),
                         .scale = layer.lora.scale});
    tape.run(add_transposed_product(columns.of(dy), lora->stacked.of(down), lora->b.grad));
  }
  return grad_down;
}

void lora_down_backward(Tape& tape, const Linear& layer, const Tensor& x, const Tensor& grad_down,
                        const Tensor& dx) {
  if (!layer.lora.drops(tape)) return tape.run(add_transposed_product(grad_down, x, layer.lora.a.grad));
  const Tensor dropped = tape.like(x);  // found again, rather than kept
  for (const auto& [name, weight, columns, lora] : layer.projections) {
    if (!lora) continue;
    const Parameter a = layer.lora.a_of(*lora);
    const Tensor own = lora->stacked.of(grad_down);
    tape.run(dropout_of(tape, layer, *lora, x, dropped));
    tape.run(add_transposed_product(own, dropped, a.grad));
    if (!dx) continue;
    tape.run(ops::Matmul{.layout = ops::Layout::kNN, .a = own, .b = a.working, .out = dropped});
    tape.run(dropout_of(tape, layer, *lora, dropped, dx, true));
  }
}

Tensor augmented_shape(const Linear& layer, DType type, int64_t stacked_rank) {
  const int64_t cols = round_up(layer.in(), kRowAlignment) + stacked_rank;
  const int64_t stride = stacked_rank > 0 ? round_up(cols, kAugmentedAlignment) : cols;
  return {nullptr, 0, type, layer.out() + stacked_rank, cols, stride};
}

int64_t spare_columns_for(int64_t stacked_rank) { return round_up(stacked_rank, kAugmentedAlignment); }

Tensor augmented_weight(Tape& tape, const Linear& layer, int64_t rows) {
  if (layer.augmented) return has_room_for_lora(layer) ? layer.augmented : Tensor();
  if (!tape.layout().decode_ahead || rows <= kFewRows || !layer.is_contiguous()) return {};

  const Tensor shape = augmented_shape(layer, tape.backend().activation_type(), layer.lora.rank());
  Tensor dense = tape.backend().scratch(shape.type, shape.rows, shape.stride).slice_cols(0, shape.cols);
  for (const Projection& p : layer.projections)
    tape.run(
        ops::Copy{p.weight, dense.slice_rows(p.columns.first, p.columns.count).slice_cols(0, layer.in())});
  return dense;
}

Tensor current_b(Tape& tape, const Linear& layer, const Tensor& augmented) {
  Tensor block = b_block(layer, augmented);
  if ((!layer.augmented || layer.stored_b == StoredB::kUnknown) && layer.projections.size() > 1)
    tape.run(ops::Clear{block});
  if (layer.stored_b != StoredB::kCurrent) put_b(tape.backend(), layer, block);
  return block;
}

void reset_stored_b(Backend& backend, Linear& layer, bool trained) {
  layer.stored_b = StoredB::kStale;
  // A streamed layer's block is filled in its copy on the device.
  if (!layer.augmented || layer.lora.rank() == 0 || !has_room_for_lora(layer) || layer.augmented.on_host)
    return;
  backend.run(ops::Clear{b_block(layer, layer.augmented)});
  if (trained) return;
  put_b(backend, layer, b_block(layer, layer.augmented));
  layer.stored_b = StoredB::kCurrent;
}

}  // namespace temper::nn
