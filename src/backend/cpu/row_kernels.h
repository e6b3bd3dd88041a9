#pragma once

#include <cstdint>

#include "ops/ops.h"

namespace temper::cpu {

// One AdamW step's constants.
struct AdamWStep {
  float clip;  // multiplies the gradients
  float beta1, beta2, epsilon;
  float decay;            // multiplies the values
  float step_size;        // the learning rate over the first moment's bias correction
  float root_correction;  // one over the root of the second moment's bias correction
};

// A row's norm is (x - mean) * inverse.
struct RowNorm {
  float mean = 0;
  float inverse = 1;
};

// Vector loops over `n` adjacent elements, on one thread. An output may be one of the inputs.
struct RowKernels {
  void (*add)(const float* a, const float* b, float* out, int64_t n);
  void (*add_scaled)(const float* x, float factor, float* out, int64_t n);  // out += factor * x
  void (*multiply)(const float* a, const float* b, float* out, int64_t n);
  void (*scale)(float* x, float factor, int64_t n);
  // out = cap * tanh(x / cap), and its derivative unless `slopes` is null.
  void (*soft_cap)(const float* x, float cap, float* out, float* slopes, int64_t n);
  bool (*all_finite)(const float* x, int64_t n);
  float (*max)(const float* x, int64_t n);
  // Returns the sum of exp(x - shift), and stores the terms unless `out` is null. No term may overflow.
  float (*exp)(const float* x, float shift, float* out, int64_t n);
  float (*dot)(const float* a, const float* b, int64_t n);
  // grad = p * (grad - mean)
  void (*softmax_backward)(const float* p, float mean, float* grad, int64_t n);

  void (*rms_norm)(const float* x, const float* weight, float epsilon, float* out, int64_t n);
  void (*rms_norm_backward)(const float* x, const float* weight, const float* grad_out, float epsilon,
                            float* grad_x, int64_t n);
  // Rotates one token's heads by a row of the op's table.
  void (*rope)(const ops::Rope& op, const float* angles, float* x);
  void (*swiglu)(ops::Activation activation, const float* gate, const float* up, float* out, int64_t n);
  // Also recomputes swiglu's result, unless `out` is null.
  void (*swiglu_backward)(ops::Activation activation, const float* gate, const float* up,
                          const float* grad_out, float* grad_gate, float* grad_up, float* out, int64_t n);
  void (*adamw)(const AdamWStep& step, const float* grads, float* first_moment, float* second_moment,
                float* values, int64_t n);

  void (*activate)(ops::Activation activation, float sharpness, const float* x, float* out, int64_t n);
  void (*activate_backward)(ops::Activation activation, const float* x, const float* grad_out, float* grad_x,
                            int64_t n);
  RowNorm (*find_norm)(ops::Norm kind, const float* x, float epsilon, int64_t n);
  // out = norm(x) * gain + offset
  void (*modulate)(const float* x, RowNorm norm, const float* gain, const float* offset, float* out,
                   int64_t n);
  void (*modulate_backward)(ops::Norm kind, const float* x, RowNorm norm, const float* gain,
                            const float* grad_out, float* grad_x, int64_t n);
};

// The loops for the best instruction set that this processor has.
const RowKernels& row_kernels();

}  // namespace temper::cpu
