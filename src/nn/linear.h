#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "nn/parameters.h"
#include "nn/tape.h"

namespace temper::nn {

// The update scale * B A. The rank is padded with zeros to a multiple of kRowAlignment, and they stay zero.
struct Lora {
  Columns ranks;  // its rows among the stacked A matrices, and so its columns of their product with the input
  Parameter b;    // [out, padded rank]
  uint32_t dropout_stream = 0;  // as in PEFT, each projection drops other values of the input
};

struct Projection {
  std::string name;  // the module's path in the checkpoint: "model.layers.0.self_attn.q_proj"
  Tensor weight;     // frozen, [out, in], perhaps quantised
  Columns columns;   // of the layer's output. They start on a multiple of kRowAlignment
  std::optional<Lora> lora;
};

// What a Linear's border for B holds between products.
enum class Border {
  kOldB,    // zeros, and B as it last was
  kB,       // for good, since the adapter is frozen
  kShared,  // what any of several adapters left there
};

// Projections of the same input. Their LoRA A matrices are stacked, so that the input is read once for all.
struct Linear {
  std::vector<Projection> projections;
  // Empty, or the projections' weights one under the other, so that they take one product, with a border of
  // zeros for LoRA: see bordered_shape.
  Tensor joined;
  Border border = Border::kOldB;
  Tensor bias;          // optional, f32 [1, out()]
  Parameter stacked_a;  // empty if no projection has LoRA
  float scale = 0;
  float dropout = 0;

  int64_t in() const { return projections.front().weight.cols; }
  int64_t out() const { return projections.back().columns.end(); }
  int64_t stacked_rank() const { return stacked_a.value.rows; }
  Parameter a_of(const Lora& lora) const { return stacked_a.slice_rows(lora.ranks.first, lora.ranks.count); }

  // Of a layer that gives a gate and then as many values, by one projection or two.
  std::array<Columns, 2> halves() const;
  bool drops(const Tape& tape) const { return dropout > 0 && tape.layout().dropout_keys; }
  // Whether the projections' outputs leave no gaps between them.
  bool can_be_joined() const;
  // Call when the adapter has been replaced.
  void reset_border(Backend& backend, bool trained);
  // The type, shape and stride of the matrix [W B; A 0]. Its first rows give the output from [x, t], and its
  // first columns the input's gradient from [dy, u], each in one product.
  Tensor bordered_shape(DType type, int64_t stacked_rank) const;
};

// The margin that lets activations take t or u beside them, up to this stacked rank.
int64_t margin_for(int64_t stacked_rank);

// The projections' outputs, side by side, plus `addend` if that is given. `layer` must outlive the tape.
Var linear(Tape& tape, const Linear& layer, const Var& x, const Var& addend = {},
           Result result = Result::kWanted);

// The parts of linear(), for layers that fuse the thin products with other work. With t = scale * x A^T, a
// projection is y = x W^T + t B^T + bias. Going back, with u = scale * dy B:
//   dB = dy^T t,   dA = u^T x,   dx = dy W + u A.
// Without LoRA, t and u are empty. Only t_of() and linear() know of dropout.
Tensor t_of(Tape& tape, const Linear& layer, const Tensor& x);
// `y` may give the result's place.
Tensor output_of(Tape& tape, const Linear& layer, const Tensor& x, const Tensor& t, const Tensor& addend = {},
                 Tensor y = {});
ops::LoraOutputGradient u_and_grad_b(const Linear& layer, const Lora& lora, const Tensor& t, const Tensor& u);
Tensor input_gradient(Tape& tape, const Linear& layer, const Tensor& dy, const Tensor& u);
ops::Matmul grad_a_product(const Linear& layer, const Tensor& x, const Tensor& u);

}  // namespace temper::nn
