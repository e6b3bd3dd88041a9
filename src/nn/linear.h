#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "nn/parameters.h"
#include "nn/tape.h"

namespace temper::nn {

// Up to this many rows, a product is bound by reading the weight, so that is best read as it
// is stored. GPUs change kernels at the same count, so the largest and the smallest batch still ask for them
// all.
constexpr int64_t kFewRows = 64;

// A projection's update, scale * B A. The rank is padded to a multiple of kRowAlignment with zeros, which
// stay.
struct Lora {
  Columns stacked;              // A's rows in StackedLora::a, and so its columns of the down projection
  Parameter b;                  // [out, padded rank]
  uint32_t dropout_stream = 0;  // as in PEFT, each projection drops other values of the input

  ops::DropoutMask own(const ops::DropoutMask& mask) const {
    return {mask.keys, mask.probability, dropout_stream};
  }
};

// What a Linear's projections share of LoRA. Their A matrices are stacked, so that the input is read once.
struct StackedLora {
  Parameter a;  // [sum of padded ranks, in]; empty if no projection has LoRA
  float scale = 0;
  float dropout = 0;

  int64_t rank() const { return a.value.rows; }
  Parameter a_of(const Lora& lora) const { return a.slice_rows(lora.stacked.first, lora.stacked.count); }
  // For the rows that the tape's forward pass has now, and but for its stream. The backward step keeps it.
  ops::DropoutMask mask(const Tape& tape) const {
    return dropout > 0 ? ops::DropoutMask{tape.dropout_keys, dropout} : ops::DropoutMask();
  }
  float scale_with(const ops::DropoutMask& mask) const { return scale / mask.kept_share(); }
};

// What the B block of an augmented weight holds between products.
enum class StoredB {
  kStale,    // an earlier value of B, with zeros around it
  kCurrent,  // B itself, since the adapter is frozen
  kUnknown,  // whatever one of several adapters left there
};

struct Projection {
  std::string name;  // the module's path in the checkpoint: "model.layers.0.self_attn.q_proj"
  Tensor weight;     // frozen, [out, in], perhaps quantised
  Columns columns;   // of the layer's output, starting on a multiple of kRowAlignment
  std::optional<Lora> lora;
};

// Projections of the same input.
struct Linear {
  std::vector<Projection> projections;
  Tensor bias;  // optional, f32 [1, out()]
  StackedLora lora;
  // Optional: one matrix that holds all projections' weights, with room for LoRA. See nn/lora.h.
  Tensor augmented;
  StoredB stored_b = StoredB::kStale;
  // If not 0, the weights, the bias, A and B hold those of so many experts, one under the other: see
  // nn/experts.h. All projections are then parts of one module, whose LoRA the first has.
  int64_t experts = 0;
  bool keeps_precision = false;     // whatever the plan says, as for a router
  std::array<ops::Fp8Rows, 2> fp8;  // optional: the joined weights and their transpose. See nn/fp8.h

  int64_t in() const { return projections.front().weight.cols; }
  int64_t out() const { return projections.back().columns.end(); }
  // The gate's and the values' columns, in a layer that gives both by one projection or two.
  std::array<Columns, 2> halves() const;
  // Whether the projections' outputs leave no gaps between them.
  bool is_contiguous() const;
};

// The projections' outputs, side by side, plus `addend` if that is given. `layer` must outlive the tape.
Var linear(Tape& tape, const Linear& layer, const Var& x, const Var& addend = {},
           Result result = Result::kWanted);

// The same in f32, for a router's logits.
Var linear_to_f32(Tape& tape, const Linear& layer, const Var& x);

// The two large products of linear(), for layers that fuse LoRA's thin products (nn/lora.h) with other work.
// `down` and `grad_down` are empty without LoRA. `y` may give the result's place.
Tensor output_of(Tape& tape, const Linear& layer, const Var& x, const Tensor& down, const Tensor& addend = {},
                 Tensor y = {});
Tensor input_gradient(Tape& tape, const Linear& layer, const Var& dy, const Tensor& grad_down,
                      const ops::DropoutMask& mask, const Tensor& addend = {});

// For Var::rounded_gradient of the layer's result on `x`.
std::shared_ptr<RoundedGradient> rounded_gradient_for(const Tape& tape, const Linear& layer, const Tensor& x);
// Takes the gradient out, with its rounding if that is still good.
Var take_rounded(const Gradient& gradient, const std::shared_ptr<RoundedGradient>& rounded);

// The steps before and after a linear layer, all optional, as ops::Project defines them.
struct Fusions {
  Tensor norm_weight;
  float epsilon = 0;
  Tensor addend;
  std::optional<ops::Activation> gate;
  Tensor out;  // the result's place, which may be f32 if there is no gate
};

// A linear layer for generation, with no backward step: one fused op where rows are few, and otherwise the
// ops of linear().
Tensor project(Tape& tape, const Linear& layer, const Tensor& x, Fusions fusions);

}  // namespace temper::nn
