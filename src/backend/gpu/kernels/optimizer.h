#pragma once

// ops::SumOfSquares and ops::AdamW.

enum { kMomentRounds = 8 };  // the vectors that a thread takes with 8-bit moments, for its group's tables

struct SumParams {
  long count;
  long per_group;
  int square;
};

struct AdamWParams {
  long count;
  int has_working;
  float max_norm, beta1, beta2, epsilon;
  float decay;              // 1 - learning rate * weight decay
  float step_size;          // learning rate / (1 - beta1^step)
  float second_correction;  // 1 / sqrt(1 - beta2^step)
};

#ifdef ON_GPU

// ops::SumOfSquares, in two launches: each group sums a stretch of squares, then one group sums those sums.
FUNCTION void sum_stretches(Thread t, SumParams p, GROUP Reduction& shared, DEVICE const float* x,
                            DEVICE float* sums) {
  const long begin = t.group_x * p.per_group;
  float sum = 0.0F;
  for (long at = begin + 8 * t.index; at < begin + p.per_group && at < p.count; at += 8 * THREADS) {
    const Vec8 vec = load_vec(x + at, p.count - at);
    UNROLL for (int i = 0; i < 8; ++i) sum += p.square != 0 ? vec.value[i] * vec.value[i] : vec.value[i];
  }
  sum = group_sum(t, shared, sum);
  if (t.index == 0) sums[t.group_x] = sum;
}

typedef AdamWParams Params;

// The tables of an 8-bit moment, as quant/moment_code.h describes them.
struct MomentCode {
  float values[256];
  float floors[256 + 8];  // see skewed()
};

struct Shared {
  MomentCode first, second;
};

struct Moments {
  Vec8 first, second;
};

FUNCTION bool is_finite(float x) { return (as_bits(x) & 0x7f800000U) != 0x7f800000U; }

// Updates up to eight values, and returns their new moments. Gradients past `count` are zero.
FUNCTION Moments update_vec(Params p, float norm_squared, Vec8 g, Vec8 x, Moments old, DEVICE float* values,
                            DEVICE bf16* working, long count) {
  const float ratio = p.max_norm / (square_root(norm_squared) + 1e-6F);
  const float clip = p.max_norm > 0.0F && ratio < 1.0F ? ratio : 1.0F;
  Moments now;
  UNROLL for (int i = 0; i < 8; ++i) {
    const float grad = g.value[i] * clip;
    now.first.value[i] = p.beta1 * old.first.value[i] + (1.0F - p.beta1) * grad;
    now.second.value[i] = p.beta2 * old.second.value[i] + (1.0F - p.beta2) * grad * grad;
    const float denominator = square_root(now.second.value[i]) * p.second_correction + p.epsilon;
    x.value[i] = p.decay * x.value[i] - p.step_size * now.first.value[i] / denominator;
  }
  store_vec(values, x, count);
  if (p.has_working != 0) store_vec(working, x, count);
  return now;
}

FUNCTION Vec8 take_gradients(DEVICE float* grads, long count) {
  const Vec8 g = load_vec(grads, count);
  store_vec(grads, zero_vec(), count);
  return g;
}

FUNCTION void adamw(Thread t, Params p, GROUP Shared& /*shared*/, DEVICE float* values, DEVICE float* grads,
                    DEVICE float* first_moment, DEVICE float* second_moment, DEVICE bf16* working,
                    DEVICE const float* norm_squared) {
  const long at = 8 * index_in_grid(t);
  const long count = p.count - at;
  if (count <= 0) return;
  const Vec8 x = load_vec(values + at, count);
  const Moments old = {load_vec(first_moment + at, count), load_vec(second_moment + at, count)};
  const Vec8 g = take_gradients(grads + at, count);
  if (!is_finite(*norm_squared)) return;

  const Moments now = update_vec(p, *norm_squared, g, x, old, values + at, working + at, count);
  store_vec(first_moment + at, now.first, count);
  store_vec(second_moment + at, now.second, count);
}

// bitsandbytes' dynamic code cuts each of seven decades into twice as many parts as the one below. With
// `top` parts in the highest, [0.1, 1], this is the centre of the part numbered `part`, where each decade's
// numbers start at its count of parts. It is within two roundings of the host's table.
FUNCTION float centre_of_part(int part, int top) {
  float decade = 1.0F;
  int parts = top;
  for (; part < parts; parts /= 2) decade *= 10.0F;
  return (0.1F + 0.9F * (float(part - parts) + 0.5F) / float(parts)) / decade;
}

FUNCTION float value_of_code(int code, bool is_signed) {
  if (code == 255) return 1.0F;
  if (!is_signed) return code == 0 ? 0.0F : centre_of_part(code + 1, 128);
  if (code == 127) return 0.0F;
  return code > 127 ? centre_of_part(code - 127, 64) : -centre_of_part(127 - code, 64);
}

// A gap after every 32 entries keeps the places that a binary search visits in different banks.
FUNCTION int skewed(int code) { return code + code / 32; }

FUNCTION void fill_tables(Thread t, GROUP MomentCode& tables, bool is_signed) {
  for (int code = t.index; code < 256; code += THREADS) {
    const float value = value_of_code(code, is_signed);
    tables.values[code] = value;
    tables.floors[skewed(code)] =
        value == 0.0F ? 0.0F : 0.5F * (value_of_code(larger(code - 1, 0), is_signed) + value);
  }
}

FUNCTION unsigned long load_codes(DEVICE const unsigned char* codes, long count) {
  if (count >= 8) return *reinterpret_cast<DEVICE const unsigned long*>(codes);
  unsigned long bytes = 0;
  NO_UNROLL for (int i = 0; i < count; ++i) bytes |= static_cast<unsigned long>(codes[i]) << (8 * i);
  return bytes;
}

FUNCTION Vec8 decode_vec(GROUP const MomentCode& tables, unsigned long bytes, float scale, long count) {
  Vec8 vec;
  UNROLL for (int i = 0; i < 8; ++i) vec.value[i] =
      i < count ? tables.values[bytes >> (8 * i) & 255] * scale : 0.0F;
  return vec;
}

// 32 neighbouring lanes hold a block, which is a whole wave or half of one. The whole wave calls this.
FUNCTION float largest_in_block(Vec8 vec) {
  float largest = 0.0F;
  UNROLL for (int i = 0; i < 8; ++i) largest = maximum(largest, maximum(vec.value[i], -vec.value[i]));
  UNROLL for (int mask = 16; mask > 0; mask /= 2) largest = maximum(largest, shuffle_xor(largest, mask));
  return as_float(as_bits(largest) & 0x7fffffffU);  // never -0
}

FUNCTION void encode_vec(GROUP const MomentCode& tables, Vec8 vec, float scale, DEVICE unsigned char* codes,
                         long count) {
  unsigned long bytes = 0;
  UNROLL for (int i = 0; i < 8; ++i) {
    const float x = scale > 0.0F ? vec.value[i] / scale : 0.0F;
    GROUP const float* place = tables.floors;
    UNROLL for (int step = 128; step > 0; step /= 2) place += x >= place[skewed(step)] ? skewed(step) : 0;
    const auto at = static_cast<unsigned>(place - tables.floors);
    bytes |= static_cast<unsigned long>(at - at / 33) << (8 * i);
  }
  if (count >= 8) *reinterpret_cast<DEVICE unsigned long*>(codes) = bytes;
  NO_UNROLL for (int i = 0; count < 8 && i < count; ++i) codes[i] =
      static_cast<unsigned char>(bytes >> (8 * i));
}

struct CodedMoment {
  DEVICE unsigned char* codes;
  DEVICE float* scales;
};

// All loads come first, to wait for memory once. The whole wave calls this, even with a count of 0.
FUNCTION void update_coded(Params p, GROUP Shared& shared, float norm_squared, DEVICE float* values,
                           DEVICE float* grads, CodedMoment first, CodedMoment second, DEVICE bf16* working,
                           long at, long count) {
  const unsigned long codes[2] = {load_codes(first.codes + at, count), load_codes(second.codes + at, count)};
  const float old_scales[2] = {count > 0 ? first.scales[at / 256] : 0.0F,
                               count > 0 ? second.scales[at / 256] : 0.0F};
  const Vec8 x = load_vec(values + at, count);
  const Vec8 g = take_gradients(grads + at, count);
  const Moments old = {decode_vec(shared.first, codes[0], old_scales[0], count),
                       decode_vec(shared.second, codes[1], old_scales[1], count)};
  const Moments now = update_vec(p, norm_squared, g, x, old, values + at, working + at, count);
  const float first_scale = largest_in_block(now.first);
  const float second_scale = largest_in_block(now.second);
  encode_vec(shared.first, now.first, first_scale, first.codes + at, count);
  encode_vec(shared.second, now.second, second_scale, second.codes + at, count);
  if (count > 0 && at % 256 == 0) {
    first.scales[at / 256] = first_scale;
    second.scales[at / 256] = second_scale;
  }
}

FUNCTION void adamw_8_bit(Thread t, Params p, GROUP Shared& shared, DEVICE float* values, DEVICE float* grads,
                          DEVICE unsigned char* first_codes, DEVICE unsigned char* second_codes,
                          DEVICE float* first_scales, DEVICE float* second_scales, DEVICE bf16* working,
                          DEVICE const float* norm_squared) {
  const CodedMoment first = {first_codes, first_scales};
  const CodedMoment second = {second_codes, second_scales};
  const float norm = *norm_squared;
  fill_tables(t, shared.first, true);
  fill_tables(t, shared.second, false);
  barrier();
  NO_UNROLL for (int round = 0; round < kMomentRounds; ++round) {
    const long start = 8 * (long(t.group_x) * kMomentRounds + round) * THREADS;
    const long at = start + 8L * t.index < p.count ? start + 8L * t.index : 0;
    const long count = start + 8L * t.index < p.count ? p.count - at : 0;
    if (!is_finite(norm)) {
      take_gradients(grads + at, count);
    } else if (start + 8L * THREADS <= p.count) {
      update_coded(p, shared, norm, values, grads, first, second, working, at, 8);
    } else {
      update_coded(p, shared, norm, values, grads, first, second, working, at, count);
    }
  }
}

#endif
