#pragma once

#include "models/block.h"

namespace temper {

struct ShortConvOptions {
  Module norm;
  Module in;    // gives B, C and x
  Module conv;  // [channels * taps], perhaps with a bias
  Module out;
  float epsilon = 0;
};

// LFM2's gated convolution, whose state is its last inputs.
std::shared_ptr<const Block> short_conv_block(const ShortConvOptions& options);

// What ops::CausalConv keeps of each sequence. Sizes that it cannot take are an Error.
int64_t conv_state_width(const Module& conv, int64_t channels);

}  // namespace temper
