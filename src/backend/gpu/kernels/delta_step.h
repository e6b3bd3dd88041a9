#pragma once

// ops::DeltaNetStep. A group takes one key head of one piece, with all its value heads, since they share the
// convolution's state for q and k. A team of lanes takes a few rows of S at a time, which are read and
// written once.
//
// Constants, such as: TAPS=4

#include "backend/gpu/kernels/recurrent.h"

enum { kLargestDeltaGroup = 8 };  // as ops::kMaxDeltaGroup

struct DeltaStepParams {
  DeltaHeadParams heads;
  long x_stride, z_stride, out_stride, conv_state_stride, state_stride;
  int tokens, channels;
  float epsilon;
};

#ifdef ON_GPU

enum { kTeams = THREADS / kTeamLanes, kTeamRows = 4 };

struct StepShared {
  float mixed[(2 + kLargestDeltaGroup) * kLargestDeltaHead];  // q, k and the group's v, after the convolution
  float results[kLargestDeltaGroup * kLargestDeltaHead];      // before the norm
  float beta[kLargestDeltaGroup], decay[kLargestDeltaGroup];
};

// The group's values are numbered through its value heads. This is such a value's place among all heads'.
FUNCTION int place_of_value(DeltaHeadParams heads, int key_head, int value) {
  const int member = value / heads.value_size;
  return (value_head_of(heads, key_head, member) - member) * heads.value_size + value;
}

// The channel that goes to StepShared::mixed[index].
FUNCTION int channel_of(DeltaHeadParams heads, int key_head, int index) {
  if (index < heads.key_size) return query_column(heads, key_head) + index;
  if (index < 2 * heads.key_size) return key_column(heads, key_head) + index - heads.key_size;
  return value_column(heads, 0) + place_of_value(heads, key_head, index - 2 * heads.key_size);
}

FUNCTION int mixed_count(DeltaHeadParams heads) {
  return 2 * heads.key_size + heads.group * heads.value_size;
}

FUNCTION void convolve_token(Thread t, DeltaStepParams p, GROUP StepShared& shared, bool restarts,
                             DEVICE const bf16* x, DEVICE const float* weight, DEVICE float* state) {
  for (int index = t.index; index < mixed_count(p.heads); index += THREADS) {
    const int channel = channel_of(p.heads, t.group_y, index);
    float inputs[TAPS];
    inputs[0] = load_one(x + channel);
    UNROLL for (int d = 1; d < TAPS; ++d) inputs[d] = restarts ? 0.0F : state[(d - 1) * p.channels + channel];
    float sum = 0.0F;
    UNROLL for (int d = 0; d < TAPS; ++d) sum += weight[channel * TAPS + TAPS - 1 - d] * inputs[d];
    UNROLL for (int d = 0; d < TAPS - 1; ++d) state[d * p.channels + channel] = inputs[d];
    shared.mixed[index] = activated<kSilu>(sum).value;
  }
}

// The lane's vector of a head in group memory, which is zero past the head's end.
FUNCTION Vec8 vec_of_head(Thread t, GROUP const float* head, int size) {
  const int col = t.index % kTeamLanes * 8;
  Vec8 vec;
  UNROLL for (int i = 0; i < 8; ++i) vec.value[i] = col < size ? head[col + i] : 0.0F;
  return vec;
}

FUNCTION Vec8 l2_normed(Vec8 vec, float scale, float epsilon) {
  const float factor = scale / square_root(team_sum(dot_vecs(vec, vec)) + epsilon);
  UNROLL for (int i = 0; i < 8; ++i) vec.value[i] *= factor;
  return vec;
}

FUNCTION void update_state(Thread t, DeltaHeadParams heads, GROUP StepShared& shared, bool restarts,
                           DEVICE float* state) {
  const int col = t.index % kTeamLanes * 8;
  const int values = heads.group * heads.value_size;
  const Vec8 q = l2_normed(vec_of_head(t, shared.mixed, heads.key_size), heads.query_scale, heads.l2_epsilon);
  const Vec8 k =
      l2_normed(vec_of_head(t, shared.mixed + heads.key_size, heads.key_size), 1.0F, heads.l2_epsilon);
  NO_UNROLL for (int first = 0; first < values; first += kTeams * kTeamRows) {
    // Value sizes are multiples of kTeamRows, so a team's rows are of one head. Spare teams keep in step.
    const int own = first + t.index / kTeamLanes * kTeamRows;
    const int value = own < values ? own : 0;
    const bool active = own < values && col < heads.key_size;
    DEVICE float* at = state + place_of_value(heads, t.group_y, value) * heads.key_size + col;
    Vec8 rows[kTeamRows];
    UNROLL for (int r = 0; r < kTeamRows; ++r) {
      rows[r] = zero_vec();
      if (active && !restarts) rows[r] = load_vec(at + r * heads.key_size, 8);
    }
    const float beta = shared.beta[value / heads.value_size];
    const float decay = shared.decay[value / heads.value_size];
    UNROLL for (int r = 0; r < kTeamRows; ++r) {
      const float update =
          beta * (shared.mixed[2 * heads.key_size + value + r] - decay * team_sum(dot_vecs(rows[r], k)));
      UNROLL for (int i = 0; i < 8; ++i) rows[r].value[i] = decay * rows[r].value[i] + update * k.value[i];
      if (active) store_vec(at + r * heads.key_size, rows[r], 8);
      const float result = team_sum(dot_vecs(rows[r], q));
      if (active && col == 0) shared.results[value + r] = result;
    }
  }
}

// The first teams take a value head each.
FUNCTION void norm_results(Thread t, DeltaStepParams p, GROUP StepShared& shared, DEVICE const bf16* z,
                           DEVICE const float* weight, DEVICE bf16* out) {
  const int size = p.heads.value_size;
  const int member = t.index / kTeamLanes;
  const int col = t.index % kTeamLanes * 8;
  Vec8 vec = vec_of_head(t, shared.results + smaller(member, p.heads.group - 1) * size, size);
  const float inverse_rms = 1.0F / square_root(team_sum(dot_vecs(vec, vec)) / float(size) + p.epsilon);
  if (member >= p.heads.group || col >= size) return;
  const int place = value_head_of(p.heads, t.group_y, member) * size + col;
  const Vec8 gate = load_vec(z + place, 8);
  vec = multiply_vecs(vec, load_vec(weight + col, 8));
  UNROLL for (int i = 0; i < 8; ++i) vec.value[i] *= inverse_rms * activated<kSilu>(gate.value[i]).value;
  store_vec(out + place, vec, 8);
}

// The states have left the chip's cache since the last token. No op writes `rows`.
FUNCTION void warm_up(Thread t, DeltaStepParams p, DEVICE const bf16* /*x*/, DEVICE const float* weight,
                      DEVICE const int* positions, DEVICE const int* rows, DEVICE const bf16* /*b*/,
                      DEVICE const bf16* /*a*/, DEVICE const float* a_log, DEVICE const float* dt_bias,
                      DEVICE const bf16* /*z*/, DEVICE const float* norm_weight, DEVICE float* conv_state,
                      DEVICE float* state, DEVICE bf16* /*out*/) {
  enum { kLine = 32 };  // floats
  const DeltaHeadParams heads = p.heads;
  const int row = rows[t.group_x];
  prefetch(positions + t.group_x);
  prefetch(a_log + value_head_of(heads, t.group_y, t.index % heads.group));
  prefetch(dt_bias + value_head_of(heads, t.group_y, t.index % heads.group));
  prefetch(norm_weight + t.index % heads.value_size);
  for (int index = 8 * t.index; index < mixed_count(heads); index += 8 * THREADS) {
    const int channel = channel_of(heads, t.group_y, index);
    prefetch(weight + channel * TAPS);
    UNROLL for (int d = 0; d < TAPS - 1; ++d)
        prefetch(conv_state + row * p.conv_state_stride + d * p.channels + channel);
  }
  const int size = heads.value_size * heads.key_size;
  for (int member = 0; member < heads.group; ++member) {
    DEVICE const float* head = state + row * p.state_stride + value_head_of(heads, t.group_y, member) * size;
    for (int at = kLine * t.index; at < size; at += kLine * THREADS) prefetch(head + at);
  }
}

// group_x is the token, and group_y the key head. A piece's first token does the work of the others.
FUNCTION void delta_net_step(Thread t, DeltaStepParams p, GROUP StepShared& shared, DEVICE const bf16* x,
                             DEVICE const float* weight, DEVICE const int* positions, DEVICE const int* rows,
                             DEVICE const bf16* b, DEVICE const bf16* a, DEVICE const float* a_log,
                             DEVICE const float* dt_bias, DEVICE const bf16* z,
                             DEVICE const float* norm_weight, DEVICE float* conv_state, DEVICE float* state,
                             DEVICE bf16* out) {
  if (!starts_piece(positions, rows, t.group_x)) return;
  const int row = rows[t.group_x];
  NO_UNROLL for (int token = t.group_x; token < p.tokens; ++token) {
    if (token > t.group_x && starts_piece(positions, rows, token)) break;
    const bool restarts = positions[token] == 0;
    const int member = THREADS - 1 - t.index;
    if (member < p.heads.group) {
      const int head = value_head_of(p.heads, t.group_y, member);
      shared.beta[member] = logistic(load_one(b + token * p.heads.b_stride + head));
      shared.decay[member] =
          decay_of(load_one(a + token * p.heads.a_stride + head), a_log[head], dt_bias[head]);
    }
    convolve_token(t, p, shared, restarts, x + token * p.x_stride, weight,
                   conv_state + row * p.conv_state_stride);
    barrier();
    update_state(t, p.heads, shared, restarts, state + row * p.state_stride);
    barrier();
    norm_results(t, p, shared, z + token * p.z_stride, norm_weight, out + token * p.out_stride);
  }
}

#endif
