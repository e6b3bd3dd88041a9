#pragma once

#include "models/blocks/gated_delta_net.h"
#include "models/blocks/short_conv.h"

// The recurrent blocks under Transformers' names, as tests/fixtures/recurrent has them.
namespace temper {

constexpr float kRecurrentEpsilon = 1e-5F;

inline Module conv_module(std::string name, int64_t channels, int64_t taps, bool bias) {
  return {
      .name = std::move(name), .out = channels * taps, .has_bias = bias, .stored_shape = {channels, 1, taps}};
}

inline GatedDeltaNetOptions delta_net_options(const std::string& path, int64_t width,
                                              const ops::DeltaHeads& heads) {
  const ModulePath mixer{path + "mixer."};
  const auto from_input = [&](const char* name, int64_t out) {
    return mixer.projections({name}, out, width)[0];
  };
  const auto bare = [&](const char* name) {
    return Module{.name = mixer.path + name, .out = heads.value_heads, .is_bare = true};
  };
  return {.norm = ModulePath{path}.norm("norm", width),
          .qkv = from_input("in_proj_qkv", heads.qkv_width()),
          .z = from_input("in_proj_z", heads.value_width()),
          .b = from_input("in_proj_b", heads.value_heads),
          .a = from_input("in_proj_a", heads.value_heads),
          .conv = conv_module(mixer.path + "conv1d", heads.qkv_width(), 4, false),
          .a_log = bare("A_log"),
          .dt_bias = bare("dt_bias"),
          .head_norm = mixer.norm("norm", heads.value_size),
          .out = mixer.projections({"out_proj"}, width, heads.value_width())[0],
          .heads = heads,
          .epsilon = kRecurrentEpsilon};
}

inline ShortConvOptions short_conv_options(const std::string& path, int64_t width, int64_t taps = 3) {
  const ModulePath mixer{path + "mixer.", /*has_bias=*/true};
  return {ModulePath{path}.norm("norm", width), mixer.projections({"in_proj"}, 3 * width, width)[0],
          conv_module(mixer.path + "conv", width, taps, true),
          mixer.projections({"out_proj"}, width, width)[0], kRecurrentEpsilon};
}

}  // namespace temper
