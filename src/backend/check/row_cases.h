#pragma once

#include "backend/check/case_parts.h"

// Cases of the ops that work on a row at a time, and of LoRA's riders.
namespace temper::cases {

struct NormCase {
  int64_t rows, cols;
  bool residual = false, backward = false;
  float epsilon = 1e-5F;

  ops::Op make(CaseTensors& t) const {
    const auto input = [&] { return t.input(t.act(), rows, cols); };
    const auto output = [&] { return t.output(t.act(), rows, cols); };
    const Tensor x = spiked_input(t, t.act(), rows, cols);
    const Tensor weight = t.input(kF32, 1, cols, 2);
    if (backward)
      return ops::RmsNormBackward{x, weight, input(), residual ? input() : Tensor(), output(), epsilon};
    return ops::RmsNorm{
        x, residual ? input() : Tensor(), weight, residual ? output() : Tensor(), output(), epsilon};
  }
};

struct RopeCase {
  int64_t rows, heads, head_size, pairs;
  ops::Pairing pairing;
  bool inverse = false;

  ops::Op make(CaseTensors& t) const {
    const Tensor table = rope_table(t, pairs);
    return ops::Rope{t.input(t.act(), rows, heads * head_size),
                     table,
                     t.indices(rows, kPositions),
                     head_size,
                     pairing,
                     inverse};
  }
};

// The heads differ in size, and the smallest are near the root of epsilon.
struct HeadNormCase {
  int64_t rows, heads, head_size;
  bool backward = false, in_place = false;

  ops::Op make(CaseTensors& t) const {
    const int64_t width = heads * head_size;
    const Tensor x = t.filled(t.act(), rows, width, [&](int64_t row, int64_t col) {
      return std::ldexp(t.random().symmetric(2), -static_cast<int>((row + col / head_size) % 4));
    });
    const Tensor weight = t.input(kF32, 1, head_size, 2);
    if (!backward) return ops::HeadNorm{x, weight, t.output(t.act(), rows, width), 0.01F};
    const Tensor grad = t.input(t.act(), rows, width);
    return ops::HeadNormBackward{x, weight, grad, in_place ? grad : t.output(t.act(), rows, width), 0.01F};
  }
};

struct ScaleBiasCapCase {
  int64_t rows, cols;
  bool bias = false, f32 = false;
  float scale = 1, soft_cap = 0;

  // The first column is far beyond any cap.
  ops::Op make(CaseTensors& t) const {
    const Tensor x = t.filled(f32 ? kF32 : t.act(), rows, cols, [&](int64_t, int64_t col) {
      return t.random().symmetric(col == 0 ? 1e4F : 4);
    });
    return ops::ScaleBiasCap{x, bias ? t.input(kF32, 1, cols) : Tensor(), scale, soft_cap};
  }
};

struct DropoutCase {
  int64_t rows, cols;
  float probability;
  bool accumulate = false;

  ops::Op make(CaseTensors& t) const {
    std::vector<int32_t> keys(rows);
    for (int32_t& key : keys) key = static_cast<int32_t>(t.random().next());
    return ops::Dropout{.x = t.input(t.act(), rows, cols),
                        .keys = t.integers(keys),
                        .out = accumulate ? t.input(t.act(), rows, cols) : t.output(t.act(), rows, cols),
                        .probability = probability,
                        .stream = 0x9000'0007U,
                        .accumulate = accumulate};
  }
};

struct LoraBackwardCase {
  int64_t rows, cols, rank;
  bool sliced = false;  // dy, t and u are the second halves of their matrices

  ops::Op make(CaseTensors& t) const {
    const auto part = [&](int64_t width, bool is_output) {
      const int64_t before = sliced ? round_up(width, kRowAlignment) : 0;
      return (is_output ? t.output(t.act(), rows, before + width) : t.input(t.act(), rows, before + width))
          .slice_cols(before, width);
    };
    return ops::LoraBackward{part(cols, false),
                             {t.input(t.act(), cols, rank), part(rank, false), part(rank, true),
                              t.input(kF32, cols, rank, 4), 0.5F}};
  }
};

struct SwiGluCase {
  int64_t rows, cols;
  float bound = 6;
  bool backward = false, in_place = false;
  int64_t rank = 0;     // of the riders
  bool sliced = false;  // gate and up lie side by side in one matrix, as do their riders' t, and their u
  ops::Activation activation = kSilu;

  ops::Op make(CaseTensors& t) const {
    const auto pair = [&](int64_t width, const auto& matrix_of) {
      if (!sliced) return std::array{matrix_of(width), matrix_of(width)};
      Slicer both{matrix_of(round_up(width, kRowAlignment) + width)};
      return std::array{both.take(width), both.take(width)};
    };
    const auto input = [&](int64_t width) { return t.input(t.act(), rows, width); };
    const auto output = [&](int64_t width) { return t.output(t.act(), rows, width); };
    const auto [gate, up] = pair(cols, [&](int64_t width) { return t.input(t.act(), rows, width, bound); });
    if (!backward) {
      ops::SwiGlu op{.gate = gate, .up = up, .out = output(cols), .activation = activation};
      if (rank > 0) op.out_lora = {t.input(t.act(), rank, cols), output(rank), 0.5F};
      return op;
    }
    const auto [grad_gate, grad_up] = in_place ? std::array{gate, up} : pair(cols, output);
    ops::SwiGluBackward op{gate, up, input(cols), grad_gate, grad_up};
    op.activation = activation;
    if (rank == 0) return op;
    const auto ts = pair(rank, input), us = pair(rank, output);
    op.gate_lora = {t.input(t.act(), cols, rank), ts[0], us[0], t.input(kF32, cols, rank, 4), 0.5F};
    op.up_lora = {t.input(t.act(), cols, rank), ts[1], us[1], t.input(kF32, cols, rank, 4), -2};
    op.out_lora = {input(rank), t.input(kF32, rank, cols, 4)};
    return op;
  }
};

}  // namespace temper::cases
