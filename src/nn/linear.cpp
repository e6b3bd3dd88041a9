#include "nn/linear.h"

#include <algorithm>

#include "base/integers.h"

namespace temper::nn {
namespace {

using enum ops::Layout;

// Up to this many rows, a product is bound by reading the weight, so one that is quantised is best read as it
// is. GPUs change kernels at the same count, so the largest and the smallest batch still ask for them all.
constexpr int64_t kFewRows = 64;
// Tensor cores read fastest from rows that start on 128 bytes.
constexpr int64_t kBorderAlignment = 64;

bool has_room_for_lora(const Linear& layer) {
  return layer.joined.rows >= layer.out() + layer.stacked_rank();
}

// The layer's weights as one matrix with a border, or else nothing.
Tensor bordered_weights(Tape& tape, const Linear& layer, int64_t rows) {
  if (layer.joined) return has_room_for_lora(layer) ? layer.joined : Tensor();
  if (!tape.layout().decode_ahead || rows <= kFewRows || !layer.can_be_joined()) return {};

  const Tensor shape = layer.bordered_shape(tape.backend().activation_type(), layer.stacked_rank());
  Tensor dense = tape.backend().scratch(shape.type, shape.rows, shape.stride).slice_cols(0, shape.cols);
  for (const Projection& p : layer.projections)
    tape.run(
        ops::Copy{p.weight, dense.slice_rows(p.columns.first, p.columns.count).slice_cols(0, layer.in())});
  return dense;
}

Tensor right_border(const Linear& layer, const Tensor& bordered) {
  return bordered.slice_rows(0, layer.out())
      .slice_cols(round_up(layer.in(), kRowAlignment), layer.stacked_rank());
}

// Each B lies beside its own projection, and the rest stays zero.
void put_b(Backend& backend, const Linear& layer, const Tensor& border) {
  for (const auto& [name, weight, columns, lora] : layer.projections) {
    if (lora)
      backend.run(
          ops::Copy{lora->b.working, lora->ranks.of(border).slice_rows(columns.first, columns.count)});
  }
}

Tensor border_with_b(Tape& tape, const Linear& layer, const Tensor& bordered) {
  Tensor border = right_border(layer, bordered);
  if ((!layer.joined || layer.border == Border::kShared) && layer.projections.size() > 1)
    tape.run(ops::Clear{border});
  if (layer.border != Border::kB) put_b(tape.backend(), layer, border);
  return border;
}

void run_thin_backward(Tape& tape, const Tensor& dy, const ops::LoraOutputGradient& lora) {
  if (lora.u.cols <= ops::kMaxFusedRank) return tape.run(ops::LoraBackward{dy, lora});
  tape.run(ops::Matmul{.layout = kNN, .a = dy, .b = lora.b, .out = lora.u, .scale = lora.scale});
  tape.run(ops::Matmul{.layout = kTN, .a = dy, .b = lora.t, .out = lora.grad_b, .accumulate = true});
}

ops::Dropout dropout_of(const Tape& tape, const Linear& layer, const Lora& lora, const Tensor& x,
                        const Tensor& out) {
  return {x, tape.layout().dropout_keys, out, layer.dropout, lora.dropout_stream};
}

// A's gradient, and its share of the input's if `dx` is given. The dropped input is found again.
void back_through_dropout(Tape& tape, const Linear& layer, const Tensor& x, const Tensor& u,
                          const Tensor& dx) {
  const Tensor dropped = tape.like(x);
  for (const auto& [name, weight, columns, lora] : layer.projections) {
    if (!lora) continue;
    const Parameter a = layer.a_of(*lora);
    tape.run(dropout_of(tape, layer, *lora, x, dropped));
    tape.run(
        ops::Matmul{.layout = kTN, .a = lora->ranks.of(u), .b = dropped, .out = a.grad, .accumulate = true});
    if (!dx) continue;
    tape.run(ops::Matmul{.layout = kNN, .a = lora->ranks.of(u), .b = a.working, .out = dropped});
    ops::Dropout back = dropout_of(tape, layer, *lora, dropped, dx);
    back.accumulate = true;
    tape.run(back);
  }
}

void multiply(Tape& tape, const Linear& layer, const Tensor& x, const Tensor& t, const Tensor& addend,
              const Tensor& y) {
  if (const Tensor bordered = bordered_weights(tape, layer, x.rows)) {
    return tape.run(ops::Matmul{.a = x,
                                .b = bordered.slice_rows(0, layer.out()).slice_cols(0, layer.in()),
                                .extra_a = t,
                                .extra_b = t ? border_with_b(tape, layer, bordered) : Tensor(),
                                .out = y,
                                .addend = addend});
  }
  for (const auto& [name, weight, columns, lora] : layer.projections) {
    tape.run(ops::Matmul{.a = x,
                         .b = weight,
                         .extra_a = lora ? lora->ranks.of(t) : Tensor(),
                         .extra_b = lora ? lora->b.working : Tensor(),
                         .out = columns.of(y),
                         .addend = addend ? columns.of(addend) : Tensor()});
  }
}

}  // namespace

std::array<Columns, 2> Linear::halves() const {
  if (projections.size() == 2) return {projections[0].columns, projections[1].columns};
  return {{{0, out() / 2}, {out() / 2, out() / 2}}};
}

bool Linear::can_be_joined() const {
  return std::all_of(projections.begin(), projections.end() - 1,
                     [](const Projection& p) { return p.columns.count % kRowAlignment == 0; });
}

void Linear::reset_border(Backend& backend, bool trained) {
  border = Border::kOldB;
  // A streamed layer's border is filled in its copy on the device.
  if (stacked_rank() == 0 || !has_room_for_lora(*this) || joined.on_host) return;
  backend.run(ops::Clear{right_border(*this, joined)});
  if (trained) return;
  put_b(backend, *this, right_border(*this, joined));
  border = Border::kB;
}

Tensor Linear::bordered_shape(DType type, int64_t stacked_rank) const {
  const int64_t cols = round_up(in(), kRowAlignment) + stacked_rank;
  return {nullptr, 0,
          type,    out() + stacked_rank,
          cols,    stacked_rank > 0 ? round_up(cols, kBorderAlignment) : cols};
}

int64_t margin_for(int64_t stacked_rank) { return round_up(stacked_rank, kBorderAlignment); }

Tensor t_of(Tape& tape, const Linear& layer, const Tensor& x) {
  if (layer.stacked_rank() == 0) return {};
  Tensor t = tape.beside(x, layer.stacked_rank());
  if (!layer.drops(tape)) {
    tape.run(ops::Matmul{.a = x, .b = layer.stacked_a.working, .out = t, .scale = layer.scale});
    return t;
  }
  const Tensor dropped = tape.like(x);
  for (const auto& [name, weight, columns, lora] : layer.projections) {
    if (!lora) continue;
    tape.run(dropout_of(tape, layer, *lora, x, dropped));
    tape.run(ops::Matmul{
        .a = dropped, .b = layer.a_of(*lora).working, .out = lora->ranks.of(t), .scale = layer.scale});
  }
  return t;
}

Tensor output_of(Tape& tape, const Linear& layer, const Tensor& x, const Tensor& t, const Tensor& addend,
                 Tensor y) {
  if (!y) y = tape.activation(x.rows, layer.out());
  multiply(tape, layer, x, t, addend, y);
  if (layer.bias) tape.run(ops::ScaleBiasCap{y, layer.bias});
  return y;
}

ops::LoraOutputGradient u_and_grad_b(const Linear& layer, const Lora& lora, const Tensor& t,
                                     const Tensor& u) {
  return {lora.b.working, lora.ranks.of(t), lora.ranks.of(u), lora.b.grad, layer.scale};
}

Tensor input_gradient(Tape& tape, const Linear& layer, const Tensor& dy, const Tensor& u) {
  Tensor dx = tape.activation(dy.rows, layer.in());
  if (const Tensor bordered = bordered_weights(tape, layer, dy.rows)) {
    const Tensor left = bordered.slice_cols(0, layer.in());
    const Tensor border = u ? left.slice_rows(layer.out(), u.cols) : Tensor();
    if (u) tape.run(ops::Copy{layer.stacked_a.working, border});
    tape.run(ops::Matmul{kNN, dy, left.slice_rows(0, layer.out()), u, border, dx});
    return dx;
  }
  for (const auto& [name, weight, columns, lora] : layer.projections) {
    tape.run(ops::Matmul{.layout = kNN,
                         .a = columns.of(dy),
                         .b = weight,
                         .extra_a = lora && u ? lora->ranks.of(u) : Tensor(),
                         .extra_b = lora && u ? layer.a_of(*lora).working : Tensor(),
                         .out = dx,
                         .accumulate = columns.first > 0});
  }
  return dx;
}

ops::Matmul grad_a_product(const Linear& layer, const Tensor& x, const Tensor& u) {
  return {.layout = kTN, .a = u, .b = x, .out = layer.stacked_a.grad, .accumulate = true};
}

Var linear(Tape& tape, const Linear& layer, const Var& x, const Var& addend, Result result) {
  const Tensor t = t_of(tape, layer, x.value);
  Var y = tape.result(result == Result::kWanted ? output_of(tape, layer, x.value, t, addend.value) : Tensor(),
                      x.gradient || addend.gradient || t);
  if (!y.gradient) return y;
  tape.record([&layer, t, input = t ? x.value : Tensor(), of_x = x.gradient, of_addend = addend.gradient,
               of_y = y.gradient](Tape& back) {
    const Tensor dy = take(of_y);
    const Tensor u = t ? back.beside(dy, t.cols) : Tensor();
    for (const Projection& p : layer.projections) {
      if (p.lora) run_thin_backward(back, p.columns.of(dy), u_and_grad_b(layer, *p.lora, t, u));
    }
    const bool drops = u && layer.drops(back);
    if (u && !drops) back.run(grad_a_product(layer, input, u));
    Tensor dx = of_x ? input_gradient(back, layer, dy, drops ? Tensor() : u) : Tensor();
    if (drops) back_through_dropout(back, layer, input, u, dx);
    back.add_gradient(of_x, std::move(dx));
    back.add_gradient(of_addend, dy);
  });
  return y;
}

}  // namespace temper::nn
