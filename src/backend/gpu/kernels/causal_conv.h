#pragma once

// ops::CausalConv and its backward pass. A thread takes eight channels along a strip of tokens, with the last
// inputs in its registers, and starts early enough to have them at the strip's first token.
// Constants, such as: TAPS=4 CONV_GATES=0

#include "backend/gpu/kernels/recurrent.h"

enum {
  kConvLanes = 32,  // neighbouring threads with the same tokens
  kConvBatch = 4,   // tokens whose loads start together
};

struct ConvParams {
  long x_stride, in_gate_stride, out_gate_stride;
  long out_stride;  // or grad_out's
  long grad_x_stride, grad_in_gate_stride, grad_out_gate_stride, state_stride;
  int tokens, channels;
  int strip;         // tokens in each
  int strip_groups;  // the first groups, which take strips; with a state, more follow
  int has_bias, has_state;
};

#ifdef ON_GPU

// A vector for each tap: of[d] belongs to the token d before the present one.
struct Window {
  Vec8 of[TAPS];
};

// The op's inputs, from the thread's first channel on.
struct ConvInputs {
  DEVICE const bf16* x;
  DEVICE const bf16* in_gate;
  DEVICE const bf16* out_gate;
  Window weights;
  Vec8 bias;
};

struct ConvToken {
  Chunk x, in_gate, out_gate;
};

// The thread's first channel, and its strip or token.
struct ConvPlace {
  int channel, item;
};

FUNCTION ConvPlace place_in_conv(Thread t, ConvParams p, int group) {
  const int across = ceil_div(p.channels, 8 * kConvLanes);
  return {(group % across * kConvLanes + t.index % kConvLanes) * 8,
          group / across * (THREADS / kConvLanes) + t.index / kConvLanes};
}

FUNCTION void clear(LOCAL Window& window) { UNROLL for (int d = 0; d < TAPS; ++d) window.of[d] = zero_vec(); }

FUNCTION void push(LOCAL Window& window, Vec8 latest) {
  UNROLL for (int d = TAPS - 1; d > 0; --d) window.of[d] = window.of[d - 1];
  window.of[0] = latest;
}

FUNCTION ConvInputs conv_inputs(ConvParams p, int channel, DEVICE const bf16* x, DEVICE const bf16* in_gate,
                                DEVICE const bf16* out_gate, DEVICE const float* weight,
                                DEVICE const float* bias) {
  ConvInputs inputs;
  inputs.x = x + channel;
  inputs.in_gate = in_gate + channel;
  inputs.out_gate = out_gate + channel;
  UNROLL for (int part = 0; part < TAPS; ++part) {
    const Vec8 stored = load_vec(weight + channel * TAPS + 8 * part, 8);
    UNROLL for (int i = 0; i < 8; ++i) {
      inputs.weights.of[TAPS - 1 - (8 * part + i) % TAPS].value[(8 * part + i) / TAPS] = stored.value[i];
    }
  }
  inputs.bias = zero_vec();
  if (p.has_bias != 0) inputs.bias = load_vec(bias + channel, 8);
  return inputs;
}

FUNCTION ConvToken fetch_token(ConvParams p, LOCAL const ConvInputs& inputs, int token) {
  ConvToken fetched = {load_chunk(inputs.x + token * p.x_stride), empty_chunk(), empty_chunk()};
  if (CONV_GATES != 0) {
    fetched.in_gate = load_chunk(inputs.in_gate + token * p.in_gate_stride);
    fetched.out_gate = load_chunk(inputs.out_gate + token * p.out_gate_stride);
  }
  return fetched;
}

FUNCTION Vec8 input_of(ConvToken token) {
  return CONV_GATES != 0 ? multiply_vecs(to_vec(token.x), to_vec(token.in_gate)) : to_vec(token.x);
}

FUNCTION Vec8 convolve(LOCAL const ConvInputs& inputs, LOCAL const Window& window) {
  Vec8 sum = inputs.bias;
  UNROLL for (int d = 0; d < TAPS; ++d) sum =
      add_vecs(sum, multiply_vecs(inputs.weights.of[d], window.of[d]));
  return sum;
}

FUNCTION Vec8 output_of(LOCAL const ConvInputs& inputs, LOCAL const Window& window, ConvToken token) {
  Vec8 sum = convolve(inputs, window);
  if (CONV_GATES != 0) return multiply_vecs(sum, to_vec(token.out_gate));
  UNROLL for (int i = 0; i < 8; ++i) sum.value[i] = activated<kSilu>(sum.value[i]).value;
  return sum;
}

// With a state, it leaves the first TAPS - 1 tokens of each piece to convolve_from_state.
FUNCTION void convolve_strip(ConvParams p, LOCAL const ConvInputs& inputs, int begin,
                             DEVICE const int* positions, DEVICE const int* rows, DEVICE bf16* out) {
  const int end = smaller(begin + p.strip, p.tokens);
  int first_written = begin;
  Window window;
  clear(window);
  NO_UNROLL for (int first = larger(0, begin - (TAPS - 1)); first < end; first += kConvBatch) {
    ConvToken fetched[kConvBatch];
    bool starts[kConvBatch];
    UNROLL for (int i = 0; i < kConvBatch; ++i) {
      const int token = smaller(first + i, end - 1);
      fetched[i] = fetch_token(p, inputs, token);
      starts[i] = p.has_state != 0 ? starts_piece(positions, rows, token) : positions[token] == 0;
    }
    UNROLL for (int i = 0; i < kConvBatch; ++i) {
      const int token = first + i;
      if (starts[i]) {
        clear(window);
        if (p.has_state != 0) first_written = larger(begin, token + TAPS - 1);
      }
      push(window, input_of(fetched[i]));
      if (token >= first_written && token < end)
        store_vec(out + token * p.out_stride, output_of(inputs, window, fetched[i]), 8);
    }
  }
}

// By bisection, after a look at the next token, which is all that decoding needs.
FUNCTION int end_of_piece(int tokens, DEVICE const int* positions, DEVICE const int* rows, int first) {
  int end = first + 1;
  for (int probe = end; end < tokens; probe = (end + tokens) / 2) {
    if (rows[probe] == rows[first] && positions[probe] == positions[first] + probe - first) {
      end = probe + 1;
    } else {
      tokens = probe;
    }
  }
  return end;
}

// One thread does all that reads or writes a piece's state, so that the two cannot race.
FUNCTION void convolve_from_state(ConvParams p, LOCAL const ConvInputs& inputs, int first, int end,
                                  bool restarts, DEVICE float* state, DEVICE bf16* out) {
  Window window;
  clear(window);
  UNROLL for (int d = 0; d < TAPS - 1; ++d) {
    if (!restarts) window.of[d] = load_vec(state + d * p.channels, 8);
  }
  const int first_of_strips = smaller(end, first + TAPS - 1);
  NO_UNROLL for (int token = first; token < first_of_strips; ++token) {
    const ConvToken fetched = fetch_token(p, inputs, token);
    push(window, input_of(fetched));
    store_vec(out + token * p.out_stride, output_of(inputs, window, fetched), 8);
  }
  NO_UNROLL for (int token = larger(first_of_strips, end - (TAPS - 1)); token < end; ++token) {
    push(window, input_of(fetch_token(p, inputs, token)));
  }
  UNROLL for (int d = 0; d < TAPS - 1; ++d) store_vec(state + d * p.channels, window.of[d], 8);
}

FUNCTION void causal_conv(Thread t, ConvParams p, GROUP Reduction& /*shared*/, DEVICE const bf16* x,
                          DEVICE const bf16* in_gate, DEVICE const bf16* out_gate, DEVICE const float* weight,
                          DEVICE const float* bias, DEVICE const int* positions, DEVICE const int* rows,
                          DEVICE float* state, DEVICE bf16* out) {
  const bool takes_strip = t.group_x < p.strip_groups;
  const ConvPlace place = place_in_conv(t, p, takes_strip ? t.group_x : t.group_x - p.strip_groups);
  const int first = takes_strip ? place.item * p.strip : place.item;
  if (place.channel >= p.channels || first >= p.tokens) return;
  if (!takes_strip && !starts_piece(positions, rows, first)) return;
  const ConvInputs inputs = conv_inputs(p, place.channel, x, in_gate, out_gate, weight, bias);
  if (takes_strip) return convolve_strip(p, inputs, first, positions, rows, out + place.channel);
  convolve_from_state(p, inputs, first, end_of_piece(p.tokens, positions, rows, first), positions[first] == 0,
                      state + rows[first] * p.state_stride + place.channel, out + place.channel);
}

// An input's gradient gathers in `sums` while the next TAPS - 1 tokens pass, so a thread also runs late.
FUNCTION void causal_conv_backward(Thread t, ConvParams p, GROUP Reduction& /*shared*/, DEVICE const bf16* x,
                                   DEVICE const bf16* in_gate, DEVICE const bf16* out_gate,
                                   DEVICE const float* weight, DEVICE const float* bias,
                                   DEVICE const int* positions, DEVICE const bf16* grad_out,
                                   DEVICE bf16* grad_x, DEVICE bf16* grad_in_gate,
                                   DEVICE bf16* grad_out_gate) {
  const ConvPlace place = place_in_conv(t, p, t.group_x);
  const int begin = place.item * p.strip;
  const int end = smaller(begin + p.strip, p.tokens);
  if (place.channel >= p.channels || begin >= end) return;
  const ConvInputs inputs = conv_inputs(p, place.channel, x, in_gate, out_gate, weight, bias);
  Window window;
  Window sums;
  clear(window);
  clear(sums);
  NO_UNROLL for (int first = larger(0, begin - (TAPS - 1)); first < end + TAPS - 1; first += kConvBatch) {
    ConvToken fetched[kConvBatch];
    Chunk grads[kConvBatch];
    int reach[kConvBatch];  // how many earlier tokens the sequence has
    UNROLL for (int i = 0; i < kConvBatch; ++i) {
      const int token = smaller(first + i, p.tokens - 1);
      fetched[i] = fetch_token(p, inputs, token);
      grads[i] = load_chunk(grad_out + token * p.out_stride + place.channel);
      reach[i] = first + i < p.tokens ? positions[token] : 0;
    }
    UNROLL for (int i = 0; i < kConvBatch; ++i) {
      const int token = first + i;
      if (reach[i] == 0) clear(window);
      push(window, input_of(fetched[i]));
      const Vec8 sum = convolve(inputs, window);
      Vec8 of_sum = to_vec(grads[i]);
      if (CONV_GATES != 0) {
        if (token >= begin && token < end)
          store_vec(grad_out_gate + token * p.grad_out_gate_stride + place.channel,
                    multiply_vecs(of_sum, sum), 8);
        of_sum = multiply_vecs(of_sum, to_vec(fetched[i].out_gate));
      } else {
        UNROLL for (int j = 0; j < 8; ++j) {
          const Activated silu = activated<kSilu>(sum.value[j]);
          of_sum.value[j] *= silu.slope * silu.slope_factor;
        }
      }
      push(sums, zero_vec());
      UNROLL for (int d = 0; d < TAPS; ++d) {
        if (d <= reach[i]) sums.of[d] = add_vecs(sums.of[d], multiply_vecs(of_sum, inputs.weights.of[d]));
      }

      const int done = token - (TAPS - 1);
      if (done < begin || done >= end) continue;
      Vec8 of_input = sums.of[TAPS - 1];
      if (CONV_GATES != 0) {
        const ConvToken again = fetch_token(p, inputs, done);
        store_vec(grad_in_gate + done * p.grad_in_gate_stride + place.channel,
                  multiply_vecs(of_input, to_vec(again.x)), 8);
        of_input = multiply_vecs(of_input, to_vec(again.in_gate));
      }
      store_vec(grad_x + done * p.grad_x_stride + place.channel, of_input, 8);
    }
  }
}

#endif
