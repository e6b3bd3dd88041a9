#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "backend/check/case_tensors.h"
#include "backend/check/op_table.h"
#include "base/integers.h"

namespace temper::cases {

using enum DType;
using enum ops::Layout;
using enum ops::Pairing;

// Each struct below describes a case, and its make() builds the op. Where a type may be act or f32, a flag
// asks for f32.

// Cuts column slices off a matrix, from left to right, each starting where a GPU allows.
struct Slicer {
  Tensor matrix;
  int64_t at = 0;

  Tensor take(int64_t cols) {
    return matrix.slice_cols(std::exchange(at, at + round_up(cols, kRowAlignment)), cols);
  }
};

struct CopyCase {
  int64_t rows, cols;
  bool from_f32 = false, to_f32 = false, accumulate = false;

  ops::Op make(CaseTensors& t) const {
    const DType to = to_f32 ? kF32 : t.act();
    return ops::Copy{t.input(from_f32 ? kF32 : t.act(), rows, cols),
                     accumulate ? t.input(to, rows, cols) : t.output(to, rows, cols), accumulate};
  }
};

struct DequantizeCase {
  int64_t rows, cols;
  DType stored;

  ops::Op make(CaseTensors& t) const {
    return ops::Copy{t.weight(stored, rows, cols), t.output(t.act(), rows, cols)};
  }
};

struct ClearCase {
  int64_t rows, cols;
  bool f32 = false;

  ops::Op make(CaseTensors& t) const { return ops::Clear{t.output(f32 ? kF32 : t.act(), rows, cols)}; }
};

struct GatherCase {
  int64_t rows, cols, entries;
  std::optional<DType> stored;  // the table is a weight of this type

  ops::Op make(CaseTensors& t) const {
    return ops::GatherRows{stored ? t.weight(*stored, entries, cols) : t.input(t.act(), entries, cols),
                           t.indices(rows, entries), t.output(t.act(), rows, cols)};
  }
};

struct GatherBackwardCase {
  int64_t rows, cols, entries;
  bool f32 = false;

  ops::Op make(CaseTensors& t) const {
    return ops::GatherRowsBackward{t.input(t.act(), rows, cols), t.indices(rows, entries),
                                   t.input(f32 ? kF32 : t.act(), entries, cols)};
  }
};

struct MatmulCase {
  ops::Layout layout;
  std::array<int64_t, 3> mnk;
  int64_t extra = 0;            // the second product's k
  std::optional<DType> stored;  // b is a weight of this type
  float scale = 1;
  bool accumulate = false, f32 = false;
  // The extra factor continues the main one in memory. k is then a multiple of kRowAlignment.
  bool joined_a = false, joined_b = false;
  bool addend = false;

  ops::Op make(CaseTensors& t) const {
    const auto factors = [&](int64_t outer, bool k_first, bool joined, std::optional<DType> weight) {
      const auto one = [&](int64_t k, std::optional<DType> type) {
        const int64_t rows = k_first ? k : outer, cols = k_first ? outer : k;
        return type ? t.weight(*type, rows, cols) : t.input(t.act(), rows, cols);
      };
      const int64_t k = mnk[2];
      if (!joined) return std::array{one(k, weight), extra > 0 ? one(extra, {}) : Tensor()};
      const Tensor both = one(k + extra, {});
      return k_first ? std::array{both.slice_rows(0, k), both.slice_rows(k, extra)}
                     : std::array{both.slice_cols(0, k), both.slice_cols(k, extra)};
    };
    const int64_t m = mnk[0], n = mnk[1];
    const auto [a, extra_a] = factors(m, layout == kTN, joined_a, {});
    const auto [b, extra_b] = factors(n, layout != kNT, joined_b, stored);
    const DType out = f32 ? kF32 : t.act();
    return ops::Matmul{layout,  a,          b,
                       extra_a, extra_b,    accumulate ? t.input(out, m, n, 4) : t.output(out, m, n),
                       scale,   accumulate, addend ? t.input(out, m, n, 4) : Tensor()};
  }
};

// Each row has a large value at one end, so that a sum that misses it is wrong by more than bf16's rounding.
inline Tensor spiked_input(CaseTensors& t, DType type, int64_t rows, int64_t cols) {
  return t.filled(type, rows, cols, [&](int64_t row, int64_t col) {
    const bool is_spike = col == (row % 2 == 0 ? cols - 1 : 0);
    return is_spike ? std::sqrt(static_cast<float>(cols)) / 4 : t.random().symmetric(1);
  });
}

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
    constexpr int64_t kPositions = 40;
    const Tensor table = t.filled(kF32, kPositions, 2 * pairs, [&](int64_t position, int64_t col) {
      const double angle = position * std::pow(100.0, -static_cast<double>(col % pairs) / pairs);
      return static_cast<float>(col < pairs ? std::cos(angle) : std::sin(angle));
    });
    return ops::Rope{t.input(t.act(), rows, heads * head_size),
                     table,
                     t.indices(rows, kPositions),
                     head_size,
                     pairing,
                     inverse};
  }
};

struct AttentionCase {
  std::vector<int32_t> segments;  // their lengths
  int64_t heads, kv_heads, head_size;
  bool causal = true;
  int32_t window = 0;
  int32_t cached = 0;   // keys before the first query, which the first segment sees
  int32_t unseen = 0;   // keys after the last query
  float sharpness = 6;  // scores have a standard deviation of a third of this
  bool backward = false;

  ops::Op make(CaseTensors& t) const {
    std::vector<int32_t> begin, end;
    int32_t first = 0, position = cached;
    for (const int32_t length : segments) {
      for (const int32_t last = position + length; position < last; ++position) {
        begin.push_back(window > 0 ? std::max(first, position + 1 - window) : first);
        end.push_back(causal ? position + 1 : last);
      }
      first = position;
    }
    const int64_t n = std::ssize(begin), keys = position + unseen;
    const int64_t width = heads * head_size, kv_width = kv_heads * head_size;
    const auto cache = [&] {
      return t.filled(t.act(), keys, kv_width,
                      [&](int64_t key, int64_t) { return t.random().symmetric(key < position ? 1 : 1e4F); });
    };
    ops::Attention forward{
        t.input(t.act(), n, width), cache(),         cache(),
        t.integers(begin),          t.integers(end), t.output(t.act(), n, width),
        t.output(kF32, heads, n),   head_size,       sharpness / std::sqrt(static_cast<float>(head_size))};
    if (!backward) return forward;
    t.compute(forward);
    return ops::AttentionBackward{forward, t.input(t.act(), n, width), t.output(t.act(), n, width),
                                  t.output(t.act(), keys, kv_width), t.output(t.act(), keys, kv_width)};
  }
};

// Causal attention as training runs it: with the segments' offsets, and with q, k and v, like their
// gradients, side by side in one matrix.
struct SegmentsCase {
  std::vector<int32_t> segments;  // their lengths; the last may be 0
  int64_t heads, kv_heads, head_size;
  int64_t longest;
  bool backward = false;

  ops::Op make(CaseTensors& t) const {
    std::vector<int32_t> offsets{0}, begin, end;
    for (const int32_t length : segments) {
      begin.insert(begin.end(), length, offsets.back());
      for (int32_t i = 1; i <= length; ++i) end.push_back(offsets.back() + i);
      offsets.push_back(offsets.back() + length);
    }
    const int64_t n = offsets.back(), width = heads * head_size, kv_width = kv_heads * head_size;
    Slicer qkv{t.input(t.act(), n, width + 2 * kv_width)};
    ops::Attention forward{.q = qkv.take(width),
                           .k = qkv.take(kv_width),
                           .v = qkv.take(kv_width),
                           .key_begin = t.integers(begin),
                           .key_end = t.integers(end),
                           .out = t.output(t.act(), n, width),
                           .log_sum_exp = t.output(kF32, heads, n),
                           .head_size = head_size,
                           .scale = 6 / std::sqrt(static_cast<float>(head_size)),
                           .segments = t.integers(offsets),
                           .longest = longest};
    if (!backward) return forward;
    t.compute(forward);
    Slicer grads{t.output(t.act(), n, width + 2 * kv_width)};
    return ops::AttentionBackward{forward, t.input(t.act(), n, width), grads.take(width),
                                  grads.take(kv_width), grads.take(kv_width)};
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
      ops::SwiGlu op{gate, up, output(cols)};
      if (rank > 0) op.of_out = {t.input(t.act(), rank, cols), output(rank), 0.5F};
      return op;
    }
    const auto [grad_gate, grad_up] = in_place ? std::array{gate, up} : pair(cols, output);
    ops::SwiGluBackward op{gate, up, input(cols), grad_gate, grad_up};
    if (rank == 0) return op;
    const auto ts = pair(rank, input), us = pair(rank, output);
    op.of_grad_gate = {t.input(t.act(), cols, rank), ts[0], us[0], t.input(kF32, cols, rank, 4), 0.5F};
    op.of_grad_up = {t.input(t.act(), cols, rank), ts[1], us[1], t.input(kF32, cols, rank, 4), -2};
    op.of_out = {input(rank), t.input(kF32, rank, cols, 4)};
    return op;
  }
};

struct CrossEntropyCase {
  int64_t rows, vocabulary;
  float centre = 0;  // of the logits; beyond 104 either way, exp(logit) is out of f32's range
  bool write_gradient = true;

  ops::Op make(CaseTensors& t) const {
    const Tensor logits = t.filled(t.act(), rows, vocabulary, [&](int64_t row, int64_t col) {
      const bool is_likely = row % 2 == 0 && col == vocabulary - 1;
      return centre + (is_likely ? 12 : t.random().symmetric(4));
    });
    return ops::CrossEntropy{logits, t.indices(rows, vocabulary), t.output(kF32, 1, rows),
                             write_gradient ? t.input(kF32, 1, rows) : Tensor()};
  }
};

struct SumOfSquaresCase {
  int64_t count;

  ops::Op make(CaseTensors& t) const {
    return ops::SumOfSquares{spiked_input(t, kF32, 1, count), t.output(kF32, 1, 1)};
  }
};

struct AdamWCase {
  int64_t count;
  int64_t step = 7;
  float norm_squared = 9;
  float max_norm = 0, decay = 0;
  bool working = false;
  bool coded = false;  // the moments have 8 bits

  ops::Op make(CaseTensors& t) const {
    ops::AdamW op{.values = t.input(kF32, 1, count),
                  .working = working ? t.input(t.act(), 1, count) : Tensor(),
                  .norm_squared = t.filled(kF32, 1, 1, [&](int64_t, int64_t) { return norm_squared; }),
                  .max_norm = max_norm,
                  .learning_rate = 0.05F,
                  .beta1 = 0.8F,
                  .beta2 = 0.95F,
                  .epsilon = 1e-3F,
                  .weight_decay = decay,
                  .step = step};
    const float moment = step == 1 ? 0 : 0.1F;
    if (coded) return with_coded_moments(op, moment, t);
    op.grads = t.input(kF32, 1, count);
    op.first_moment = t.input(kF32, 1, count, moment);
    op.second_moment =
        t.filled(kF32, 1, count, [&](int64_t, int64_t) { return moment * t.random().uniform(); });
    return op;
  }

  // Of every four blocks, the second starts from zero with gradients that span all the codes' decades and
  // more, and the fourth is zero and stays so.
  ops::Op with_coded_moments(ops::AdamW op, float moment, CaseTensors& t) const {
    op.grads = t.filled(kF32, 1, count, [&](int64_t, int64_t i) {
      const int64_t kind = i / ops::kMomentBlock % 4;
      const float grad = t.random().symmetric(1);
      return kind == 3 ? 0 : kind == 1 ? std::ldexp(grad, -static_cast<int>(t.random().below(28))) : grad;
    });
    for (Tensor* codes : {&op.first_moment, &op.second_moment}) {
      std::vector<uint8_t> values(count);
      for (uint8_t& value : values) value = static_cast<uint8_t>(t.random().next());
      *codes = t.bytes(values);
    }
    op.moment_scales = t.filled(kF32, 2, ceil_div(count, ops::kMomentBlock), [&](int64_t, int64_t block) {
      return block % 2 == 1 ? 0 : moment * (1 + 4 * t.random().uniform());
    });
    return op;
  }
};

using Table = std::vector<OpCase>;

template <class Case>
void add(Table& table, std::string name, const Case& description) {
  table.push_back({std::move(name), [description](CaseTensors& t) { return description.make(t); }});
}

}  // namespace temper::cases
