#pragma once

// The scalars of the ops that serve image models, under the rules of params.h.

// In the backward pass, `addend` is grad_other and `out` is grad_x.
struct ModulateParams {
  long x_stride, grad_out_stride, addend_stride, out_stride, partial_stride;
  int rows, width;
  int groups;  // that share the rows in the backward pass. Each leaves two rows of partial sums
  int norm, factor;
  int has_weight, has_bias, has_scale, has_shift, has_addend, has_out, has_sums;
  float epsilon;
  int unused;
};

struct ActivateParams {
  long rows, cols, x_stride, grad_out_stride, out_stride;
  int in_place;
  float sharpness;
};

struct SoftmaxParams {
  long x_stride, bias_stride, out_stride;
  int keys;
  int has_bias;
};

// The statistics have a column for each channel. Their rows are its group's mean and the factor that follows
// it, and then for each slice of the pixels their mean and their sum of squared deviations.
struct GroupNormParams {
  long pixels, x_stride, out_stride, statistics_stride;
  int slices;  // slice s is pixels s, s + slices and so on
  int channels, group_size;
  int silu;
  float epsilon;
  int unused;
};
