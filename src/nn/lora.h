#pragma once

#include "nn/linear.h"

// LoRA's share of a linear layer. With down = scale * x A^T, a projection is y = x W^T + down B^T + bias.
// Going back, with grad_down = scale * dy B:
//   dB = dy^T down,   dA = grad_down^T x,   dx = dy W + grad_down A.
//
// The fast path keeps the augmented weight [W B; A 0]. Its first rows give y from [x, down], and its first
// columns give dx from [dy, grad_down], each in one product.
namespace temper::nn {

// The down projection, beside x, under the tape's dropout. Empty without LoRA.
Tensor lora_down(Tape& tape, const Linear& layer, const Tensor& x);
// y = addend + down B^T, for a frozen product that cannot take this along. The addend is optional.
void lora_up(Tape& tape, const Linear& layer, const Tensor& down, const Tensor& addend, const Tensor& y);

// Below, `mask` is what StackedLora::mask() gave in the forward pass.

// Finds dB, and returns grad_down, beside dy.
Tensor lora_up_backward(Tape& tape, const Linear& layer, const Tensor& down, const Tensor& dy,
                        const ops::DropoutMask& mask);
// The same for one projection, as a part of a fused op.
ops::LoraOutputGradient fused_up_backward(const Linear& layer, const Lora& lora, const Tensor& down,
                                          const Tensor& grad_down, const ops::DropoutMask& mask);
// Finds dA.
void lora_down_backward(Tape& tape, const Linear& layer, const Tensor& x, const Tensor& grad_down,
                        const ops::DropoutMask& mask);
// dx = addend + mask(grad_down A), as lora_up() is for y.
void lora_input_gradient(Tape& tape, const Linear& layer, const Tensor& grad_down,
                         const ops::DropoutMask& mask, const Tensor& addend, const Tensor& dx);

// The type, shape and stride of the augmented weight.
Tensor augmented_shape(const Linear& layer, DType type, int64_t stacked_rank);
// The spare columns that let activations take `down` or `grad_down` beside them, up to this stacked rank.
int64_t spare_columns_for(int64_t stacked_rank);
// The weights of a contiguous layer in the workspace, dense and shaped as an augmented weight of this rank.
Tensor joined_copy(Backend& backend, const Linear& layer, int64_t stacked_rank);
// For a product of `rows` rows: the layer's own augmented weight, a dequantised one in the workspace, or
// none.
Tensor augmented_weight(Tape& tape, const Linear& layer, int64_t rows);
// The B block of that weight, brought up to date.
Tensor current_b(Tape& tape, const Linear& layer, const Tensor& augmented);
// Call when the layer's adapter has been replaced.
void reset_stored_b(Backend& backend, Linear& layer, bool trained);

}  // namespace temper::nn
