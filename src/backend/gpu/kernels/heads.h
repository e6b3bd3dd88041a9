#pragma once

// ops::HeadNorm, its backward pass and ops::StoreKeys, and at the end ops::Rope and SplitHeads. A head
// belongs to some neighbouring lanes, each with two vectors of it, so that it is read once and summed
// without a barrier. The first lanes have the values that Rope pairs, and the others the rest.

struct HeadsParams {
  long stride[3];  // of the matrices that have a row for each token, in the order of the kernel's buffers
  long table_stride, q_table_stride, keys_stride, values_stride;
  int rows, heads, kv_heads, head_size, pairs;
  int vec_size;   // values in each of a thread's two vectors
  int lane_bits;  // 2^lane_bits lanes share a head
  int has_norm, in_place;
  float epsilon;
};

struct RopeParams {
  long rows, x_stride, table_stride;
  int heads, head_size, pairs;
  int vec_size;  // pairs that one thread rotates
  int adjacent;
  float sign;
};

struct SplitHeadsParams {
  long rows, joined_stride, even_stride, odd_stride;
  int heads, head_size;  // of `even`
  int vec_size;
};

#ifdef ON_GPU

typedef HeadsParams Params;
typedef Reduction Shared;

// A thread's two vectors, by their columns in the head. Threads past the last head have counts of zero.
struct HeadPart {
  long row;
  int head;
  int col[2], count[2];
  bool rotates;
};

struct TwoVecs {
  Vec8 of[2];
};

FUNCTION HeadPart part_of(Thread t, Params p) {
  const int heads = p.heads + 2 * p.kv_heads;
  const unsigned head =
      unsigned(t.group_x) * unsigned(THREADS >> p.lane_bits) + unsigned(t.index >> p.lane_bits);
  const int lanes = 1 << p.lane_bits;
  const int lane = t.index & (lanes - 1);
  const int rotating = p.vec_size == 8 ? (p.pairs + 7) / 8 : (p.pairs + 6) / 7;
  HeadPart part;
  const int row = int(head / unsigned(heads));
  part.row = smaller(row, p.rows - 1);
  part.head = int(head % unsigned(heads));
  part.rotates = lane < rotating;
  UNROLL for (int i = 0; i < 2; ++i) {
    part.col[i] = part.rotates ? i * p.pairs + lane * p.vec_size
                               : 2 * p.pairs + (i * (lanes - rotating) + lane - rotating) * p.vec_size;
    const int end = part.rotates ? (i + 1) * p.pairs : p.head_size;
    part.count[i] = row < p.rows ? smaller(p.vec_size, end - part.col[i]) : 0;
  }
  return part;
}

template <typename Value>
FUNCTION TwoVecs load_part(DEVICE const Value* head, LOCAL const HeadPart& part) {
  TwoVecs vecs;
  UNROLL for (int i = 0; i < 2; ++i) vecs.of[i] = load_vec(head + part.col[i], part.count[i]);
  return vecs;
}

// load_part in two steps, so that other loads can start in between.
struct TwoChunks {
  Chunk of[2];
};

FUNCTION TwoChunks fetch_part(DEVICE const bf16* head, LOCAL const HeadPart& part) {
  TwoChunks chunks;
  UNROLL for (int i = 0; i < 2; ++i) chunks.of[i] = fetch_vec(head + part.col[i], part.count[i]);
  return chunks;
}

FUNCTION TwoVecs to_vecs(TwoChunks chunks) { return {{to_vec(chunks.of[0]), to_vec(chunks.of[1])}}; }

FUNCTION void store_part(DEVICE bf16* head, LOCAL const HeadPart& part, LOCAL const TwoVecs& vecs) {
  UNROLL for (int i = 0; i < 2; ++i) store_vec(head + part.col[i], vecs.of[i], part.count[i]);
}

FUNCTION TwoVecs times(TwoVecs a, LOCAL const TwoVecs& b, float factor) {
  UNROLL for (int i = 0; i < 2; ++i) {
    UNROLL for (int j = 0; j < 8; ++j) a.of[i].value[j] *= factor * b.of[i].value[j];
  }
  return a;
}

// mean(a * b) over the head. The whole wave calls it.
FUNCTION float mean_product(Params p, LOCAL const TwoVecs& a, LOCAL const TwoVecs& b) {
  float sum = 0.0F;
  UNROLL for (int i = 0; i < 2; ++i) {
    UNROLL for (int j = 0; j < 8; ++j) sum += a.of[i].value[j] * b.of[i].value[j];
  }
  for (int mask = 1; mask < 1 << p.lane_bits; mask *= 2) sum += shuffle_xor(sum, mask);
  return sum / float(p.head_size);
}

FUNCTION float inverse_rms(Params p, LOCAL const TwoVecs& x) {
  return 1.0F / square_root(mean_product(p, x, x) + p.epsilon);
}

FUNCTION long offset_of(Params p, LOCAL const HeadPart& part, long stride) {
  return part.row * stride + part.head * p.head_size;
}

// `angle` has the cosines, and then the sines.
FUNCTION TwoVecs rotated(TwoVecs x, LOCAL const TwoVecs& angle, float sign) {
  UNROLL for (int j = 0; j < 8; ++j) {
    const float first = x.of[0].value[j];
    const float second = x.of[1].value[j];
    x.of[0].value[j] = first * angle.of[0].value[j] - second * sign * angle.of[1].value[j];
    x.of[1].value[j] = second * angle.of[0].value[j] + first * sign * angle.of[1].value[j];
  }
  return x;
}

FUNCTION TwoVecs angle_of(Params p, LOCAL const HeadPart& part, DEVICE const float* table,
                          DEVICE const int* positions) {
  if (!part.rotates) return {{zero_vec(), zero_vec()}};
  return load_part(table + positions[part.row] * p.table_stride, part);
}

FUNCTION void head_norm(Thread t, Params p, GROUP Shared& /*shared*/, DEVICE const bf16* x,
                        DEVICE const float* weight, DEVICE const float* table, DEVICE const int* positions,
                        DEVICE bf16* out) {
  const HeadPart part = part_of(t, p);
  const TwoChunks fetched = fetch_part(x + offset_of(p, part, p.stride[0]), part);
  const TwoVecs angle = angle_of(p, part, table, positions);
  const TwoVecs w = load_part(weight, part);
  const TwoVecs s = to_vecs(fetched);
  const TwoVecs normed = times(s, w, inverse_rms(p, s));
  store_part(out + offset_of(p, part, p.stride[1]), part,
             part.rotates ? rotated(normed, angle, 1.0F) : normed);
}

// As rms_norm_backward in norm.h. In place, grad_out is not used.
FUNCTION void head_norm_backward(Thread t, Params p, GROUP Shared& /*shared*/, DEVICE const bf16* x,
                                 DEVICE const float* weight, DEVICE const float* table,
                                 DEVICE const int* positions, DEVICE const bf16* grad_out,
                                 DEVICE bf16* grad_x) {
  if (p.in_place != 0) grad_out = grad_x;
  const HeadPart part = part_of(t, p);
  const TwoChunks fetched = fetch_part(x + offset_of(p, part, p.stride[0]), part);
  const TwoChunks fetched_grad = fetch_part(grad_out + offset_of(p, part, p.stride[1]), part);
  const TwoVecs angle = angle_of(p, part, table, positions);
  TwoVecs g = to_vecs(fetched_grad);
  g = times(load_part(weight, part), part.rotates ? rotated(g, angle, -1.0F) : g, 1.0F);
  const TwoVecs s = to_vecs(fetched);
  const float factor = inverse_rms(p, s);
  const float along = mean_product(p, g, s) * factor * factor;
  UNROLL for (int i = 0; i < 2; ++i) {
    UNROLL for (int j = 0; j < 8; ++j) {
      g.of[i].value[j] = factor * (g.of[i].value[j] - along * s.of[i].value[j]);
    }
  }
  store_part(grad_x + offset_of(p, part, p.stride[2]), part, g);
}

// While the kernel before it finishes, what store_keys looks up can be on its way. No op writes positions.
FUNCTION void warm_up(Thread t, Params p, DEVICE bf16* /*q*/, DEVICE const bf16* /*k*/,
                      DEVICE const bf16* /*v*/, DEVICE const float* q_norm, DEVICE const float* k_norm,
                      DEVICE const float* table, DEVICE const float* /*q_table*/, DEVICE const int* positions,
                      DEVICE const int* slots, DEVICE bf16* /*keys*/, DEVICE bf16* /*values*/) {
  const HeadPart part = part_of(t, p);
  prefetch(slots + part.row);
  UNROLL for (int i = 0; i < 2; ++i) {
    if (part.count[i] <= 0) continue;
    if (p.has_norm != 0) prefetch((part.head < p.heads ? q_norm : k_norm) + part.col[i]);
    if (part.rotates) prefetch(table + positions[part.row] * p.table_stride + part.col[i]);
  }
}

// A row's heads are those of q, then of k, then of v.
FUNCTION void store_keys(Thread t, Params p, GROUP Shared& /*shared*/, DEVICE bf16* q, DEVICE const bf16* k,
                         DEVICE const bf16* v, DEVICE const float* q_norm, DEVICE const float* k_norm,
                         DEVICE const float* table, DEVICE const float* q_table, DEVICE const int* positions,
                         DEVICE const int* slots, DEVICE bf16* keys, DEVICE bf16* values) {
  HeadPart part = part_of(t, p);
  const int position = positions[part.row];
  const int slot = slots[part.row];
  const bool is_query = part.head < p.heads;
  const bool is_value = part.head >= p.heads + p.kv_heads;
  if (!is_query) part.head -= is_value ? p.heads + p.kv_heads : p.heads;

  DEVICE const bf16* from = q + offset_of(p, part, p.stride[0]);
  if (!is_query) from = is_value ? v + offset_of(p, part, p.stride[2]) : k + offset_of(p, part, p.stride[1]);
  const TwoChunks fetched = fetch_part(from, part);
  TwoVecs weight = {{zero_vec(), zero_vec()}};
  if (p.has_norm != 0) weight = load_part(is_query ? q_norm : k_norm, part);
  const bool rotates = part.rotates && !is_value;
  TwoVecs angle = {{zero_vec(), zero_vec()}};
  if (rotates)
    angle =
        load_part(is_query ? q_table + position * p.q_table_stride : table + position * p.table_stride, part);

  TwoVecs x = to_vecs(fetched);
  if (p.has_norm != 0) {
    const float factor = inverse_rms(p, x);
    if (!is_value) x = times(x, weight, factor);
  }
  if (rotates) x = rotated(x, angle, 1.0F);
  DEVICE bf16* to = q + part.row * p.stride[0];
  if (!is_query) to = is_value ? values + slot * p.values_stride : keys + slot * p.keys_stride;
  store_part(to + part.head * p.head_size, part, x);
}

// ops::Rope. A thread rotates p.vec_size pairs of one head: a whole vector of values where heads keep vectors
// aligned, and otherwise fewer, which load_vec and store_vec move one by one.

FUNCTION void rope(Thread t, RopeParams p, GROUP Reduction& /*shared*/, DEVICE bf16* x,
                   DEVICE const float* table, DEVICE const int* positions) {
  const int per_head = ceil_div(p.pairs, p.vec_size);
  const GridPlace at = place_in_grid(t, per_head * p.heads);
  const long row = at.row;
  const int in_row = at.in_row;
  if (row >= p.rows) return;
  const int pair = in_row % per_head * p.vec_size;
  const int count = smaller(p.vec_size, p.pairs - pair);

  x += row * p.x_stride + in_row / per_head * p.head_size;
  table += positions[row] * p.table_stride + pair;
  const Vec8 cosine = load_vec(table, count);
  const Vec8 sine = load_vec(table + p.pairs, count);

  if (p.adjacent != 0) {
    Vec8 both = load_vec(x + 2 * pair, 2 * count);
    UNROLL for (int i = 0; i < 4; ++i) {
      const float u = both.value[2 * i];
      const float v = both.value[2 * i + 1];
      both.value[2 * i] = u * cosine.value[i] - p.sign * v * sine.value[i];
      both.value[2 * i + 1] = v * cosine.value[i] + p.sign * u * sine.value[i];
    }
    store_vec(x + 2 * pair, both, 2 * count);
    return;
  }
  Vec8 first = load_vec(x + pair, count);
  Vec8 second = load_vec(x + p.pairs + pair, count);
  UNROLL for (int i = 0; i < 8; ++i) {
    const float u = first.value[i];
    const float v = second.value[i];
    first.value[i] = u * cosine.value[i] - p.sign * v * sine.value[i];
    second.value[i] = v * cosine.value[i] + p.sign * u * sine.value[i];
  }
  store_vec(x + pair, first, count);
  store_vec(x + p.pairs + pair, second, count);
}

// ops::SplitHeads. A thread moves p.vec_size values of an even head and of the odd one after it.
struct SplitPlace {
  long joined, even, odd;
  int count;
};

FUNCTION SplitPlace split_place(Thread t, SplitHeadsParams p) {
  const int per_head = ceil_div(p.head_size, p.vec_size);
  const GridPlace at = place_in_grid(t, per_head * p.heads);
  const long row = at.row;
  const int head_col = at.in_row / per_head * p.head_size;
  const int within = at.in_row % per_head * p.vec_size;
  return {row * p.joined_stride + 2L * head_col + within, row * p.even_stride + head_col + within,
          row * p.odd_stride + head_col + within,
          row < p.rows ? smaller(p.vec_size, p.head_size - within) : 0};
}

FUNCTION void split_heads(Thread t, SplitHeadsParams p, GROUP Reduction& /*shared*/,
                          DEVICE const bf16* joined, DEVICE bf16* even, DEVICE bf16* odd) {
  const SplitPlace at = split_place(t, p);
  store_vec(even + at.even, load_vec(joined + at.joined, at.count), at.count);
  store_vec(odd + at.odd, load_vec(joined + at.joined + p.head_size, at.count), at.count);
}

FUNCTION void join_heads(Thread t, SplitHeadsParams p, GROUP Reduction& /*shared*/, DEVICE bf16* joined,
                         DEVICE const bf16* even, DEVICE const bf16* odd) {
  const SplitPlace at = split_place(t, p);
  store_vec(joined + at.joined, load_vec(even + at.even, at.count), at.count);
  store_vec(joined + at.joined + p.head_size, load_vec(odd + at.odd, at.count), at.count);
}

#endif
