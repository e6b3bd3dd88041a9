#pragma once

#include "backend/check/case_parts.h"

// Cases of the ops that serve image models.
namespace temper::cases {

// Under LayerNorm, the first row lies far from zero, where a variance from the mean square would be wrong.
struct ModulateCase {
  int64_t rows, cols;
  ops::Norm norm;
  std::optional<ops::Factor> factor;  // with a scale
  bool weight = false, bias = false, shift = false, addend = false;

  ops::Op make(CaseTensors& t) const;
};

struct ModulateBackwardCase {
  int64_t rows, cols;
  ops::Norm norm;
  ops::Factor factor;
  bool weight = false, grad_other = false, grad_x = true, grad_scale = true, grad_shift = false;

  ops::Op make(CaseTensors& t) const;
};

struct ActivateCase {
  int64_t rows, cols;
  ops::Activation activation;
  bool in_place = false, backward = false;
  float bound = 6, sharpness = 1;

  ops::Op make(CaseTensors& t) const;
};

// Scores are too large to go into an exponential as they are, and a bias masks some with minus infinity.
struct SoftmaxCase {
  int64_t rows, keys;
  bool bias = false;

  ops::Op make(CaseTensors& t) const;
};

// Groups and their channels differ in mean and in size. The first group lies far from zero.
struct GroupNormCase {
  int64_t pixels, channels, groups;
  bool silu = false;

  ops::Op make(CaseTensors& t) const;
};

}  // namespace temper::cases
