#pragma once

#include <optional>

#include "backend/backend.h"
#include "formats/image/image.h"

// The VAE's layers. They run in the backend's workspace, and have no backward pass.
namespace temper::vae {

struct Features {
  Tensor values;  // [pixels, channels], row by row
  Size size;
};

// Also a 1 x 1 convolution.
struct Affine {
  Tensor weight;  // act [out, in]
  Tensor bias;    // f32 [1, out]

  void apply(Backend& backend, const Tensor& x, const Tensor& out, bool accumulate = false) const;
  Tensor operator()(Backend& backend, const Tensor& x) const;
};

enum class Resampling {
  kNone,
  kHalve,   // a stride of 2, with padding only below and to the right
  kDouble,  // of an input in which each pixel is repeated 2 x 2
};

// 3 x 3, padded with zeros.
struct Convolution {
  static constexpr int64_t kTaps = 9;

  // The weight's columns are [tap row, tap column, channel], with zeros for channels up to a multiple of
  // kRowAlignment.
  Affine product;
  Resampling resampling = Resampling::kNone;

  void apply(Backend& backend, const Features& x, const Features& out, bool accumulate = false) const;
  Features operator()(Backend& backend, const Features& x, std::optional<DType> type = {}) const;
};

struct Normalisation {
  Tensor weight, bias;  // f32 [1, channels]
  int64_t groups = 0;
  bool silu = true;

  Features operator()(Backend& backend, const Features& x) const;
};

// These two add their results to x where it lies.
struct ResidualBlock {
  Normalisation norm1;
  Convolution conv1;
  Normalisation norm2;
  Convolution conv2;
  std::optional<Affine> shortcut;

  Features operator()(Backend& backend, Features x) const;
};

// One head as wide as x, which is more than ops::Attention takes.
struct AttentionBlock {
  Normalisation norm;
  Affine q, k, v, out;

  Features operator()(Backend& backend, Features x) const;
};

}  // namespace temper::vae
