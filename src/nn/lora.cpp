#include "nn/lora.h"

#include <algorithm>

#include "base/integers.h"

namespace temper::nn {
namespace {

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

// A layer's adapters have one rank, and dropout streams that follow each other.
const Lora& first_lora(const Linear& layer) {
  return std::ranges::find_if(layer.projections, [](const Projection& p) { return p.lora.has_value(); })
      ->lora.value();
}

// Calls visit(some of the stacked rank, its mask, its parts) for pieces that the ops with a mask can take.
template <class Visit>
void for_each_masked_piece(const Linear& layer, const ops::DropoutMask& mask, const Visit& visit) {
  const ops::DropoutMask own = first_lora(layer).own(mask);
  const int64_t rank = first_lora(layer).stacked.count, parts = layer.lora.rank() / rank;
  if (rank <= ops::kMaxFusedRank) return visit(Columns{0, layer.lora.rank()}, own, parts);
  for (int64_t part = 0; part < parts; ++part) {
    for (int64_t first = 0; first < rank; first += ops::kMaxFusedRank)
      visit(Columns{part * rank + first, std::min(ops::kMaxFusedRank, rank - first)}, own.later(part), 1);
  }
}

ops::Matmul add_transposed_product(const Tensor& a, const Tensor& b, const Tensor& sum) {
  return {.layout = ops::Layout::kTN, .a = a, .b = b, .out = sum, .accumulate = true};
}

}  // namespace

Tensor lora_down(Tape& tape, const Linear& layer, const Tensor& x) {
  const StackedLora& all = layer.lora;
  if (all.rank() == 0) return {};
  Tensor down = tape.beside(x, all.rank());
  const ops::DropoutMask mask = all.mask(tape);
  if (!mask.keys) {
    tape.run(ops::Matmul{.a = x, .b = all.a.working, .out = down, .scale = all.scale});
    return down;
  }
  for_each_masked_piece(layer, mask, [&](Columns ranks, const ops::DropoutMask& own, int64_t parts) {
    tape.run(ops::LoraDown{
        x,
        {all.a.working.slice_rows(ranks.first, ranks.count), ranks.of(down), all.scale_with(mask), own},
        parts});
  });
  return down;
}

void lora_up(Tape& tape, const Linear& layer, const Tensor& down, const Tensor& addend, const Tensor& y) {
  for (const auto& [name, weight, columns, lora] : layer.projections) {
    const Tensor own = addend ? columns.of(addend) : Tensor(), out = columns.of(y);
    if (lora) {
      tape.run(ops::Matmul{.a = lora->stacked.of(down), .b = lora->b.working, .out = out, .addend = own});
    } else {
      tape.run(own ? ops::Op(ops::Copy{own, out}) : ops::Clear{out});
    }
  }
}

ops::LoraOutputGradient fused_up_backward(const Linear& layer, const Lora& lora, const Tensor& down,
                                          const Tensor& grad_down, const ops::DropoutMask& mask) {
  return {lora.b.working, lora.stacked.of(down), lora.stacked.of(grad_down), lora.b.grad,
          layer.lora.scale_with(mask)};
}

Tensor lora_up_backward(Tape& tape, const Linear& layer, const Tensor& down, const Tensor& dy,
                        const ops::DropoutMask& mask) {
  if (!down) return {};
  Tensor grad_down = tape.beside(dy, down.cols);
  ops::LoraBackward fused;
  for (const auto& [name, weight, columns, lora] : layer.projections) {
    if (!lora) continue;
    if (lora->stacked.count <= ops::kMaxFusedRank) {
      fused.parts.at(fused.count()) = {columns.of(dy),
                                       fused_up_backward(layer, *lora, down, grad_down, mask)};
      if (fused.count() == fused.parts.size()) tape.run(std::exchange(fused, {}));
      continue;
    }
    tape.run(ops::Matmul{.layout = ops::Layout::kNN,
                         .a = columns.of(dy),
                         .b = lora->b.working,
                         .out = lora->stacked.of(grad_down),
                         .scale = layer.lora.scale_with(mask)});
    tape.run(add_transposed_product(columns.of(dy), lora->stacked.of(down), lora->b.grad));
  }
  if (fused.count() > 0) tape.run(fused);
  return grad_down;
}

void lora_down_backward(Tape& tape, const Linear& layer, const Tensor& x, const Tensor& grad_down,
                        const ops::DropoutMask& mask) {
  const Tensor& grad_a = layer.lora.a.grad;
  if (!mask.keys) return tape.run(add_transposed_product(grad_down, x, grad_a));
  for_each_masked_piece(layer, mask, [&](Columns ranks, const ops::DropoutMask& own, int64_t parts) {
    tape.run(ops::LoraDownBackward{
        x, {ranks.of(grad_down), grad_a.slice_rows(ranks.first, ranks.count), own}, parts});
  });
}

void lora_input_gradient(Tape& tape, const Linear& layer, const Tensor& grad_down,
                         const ops::DropoutMask& mask, const Tensor& addend, const Tensor& dx) {
  const Tensor& a = layer.lora.a.working;
  if (!mask.keys)
    return tape.run(
        ops::Matmul{.layout = ops::Layout::kNN, .a = grad_down, .b = a, .out = dx, .addend = addend});
  const Lora& first = first_lora(layer);
  tape.run(ops::DroppedProduct{grad_down, a, addend, dx, first.own(mask), a.rows / first.stacked.count});
}

Tensor augmented_shape(const Linear& layer, DType type, int64_t stacked_rank) {
  const int64_t cols = round_up(layer.in(), kRowAlignment) + stacked_rank;
  const int64_t stride = stacked_rank > 0 ? round_up(cols, kAugmentedAlignment) : cols;
  return {nullptr, 0, type, layer.out() + stacked_rank, cols, stride};
}

int64_t spare_columns_for(int64_t stacked_rank) { return round_up(stacked_rank, kAugmentedAlignment); }

Tensor joined_copy(Backend& backend, const Linear& layer, int64_t stacked_rank) {
  const Tensor shape = augmented_shape(layer, backend.activation_type(), stacked_rank);
  Tensor dense = backend.scratch(shape.type, shape.rows, shape.stride).slice_cols(0, shape.cols);
  for (const Projection& p : layer.projections)
    backend.run(
        ops::Copy{p.weight, dense.slice_rows(p.columns.first, p.columns.count).slice_cols(0, layer.in())});
  return dense;
}

Tensor augmented_weight(Tape& tape, const Linear& layer, int64_t rows) {
  if (layer.augmented) return has_room_for_lora(layer) ? layer.augmented : Tensor();
  if (!tape.layout().decode_ahead || rows <= kFewRows || !layer.is_contiguous()) return {};
  return joined_copy(tape.backend(), layer, layer.lora.rank());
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
