#pragma once

// The kernel language in Metal Shading Language 3.1. docs/kernels.md says what each name means. There is no
// `using namespace metal`, so kernels' names cannot clash with those that Apple has or adds.

#include <metal_stdlib>

#define DEVICE device
#define GROUP threadgroup
#define LOCAL thread
#define TABLE static constant
#define FUNCTION static inline __attribute__((always_inline))
#define UNROLL _Pragma("clang loop unroll(full)")
#define NO_UNROLL _Pragma("clang loop unroll(disable)")

// NOLINTNEXTLINE(bugprone-macro-parentheses): a type cannot be put in parentheses
#define BUFFER(slot, Type) device Type* buffer##slot [[buffer(slot)]]
// The driver cuts a long launch into several along x, and says in the last slot where each part starts.
// Apple does not say how a group's threads are dealt into waves, so a thread's index is made from its lane.
#define ENTRY(name, body, buffers, arguments)                                                           \
  [[max_total_threads_per_threadgroup(THREADS)]] kernel void name(                                      \
      constant Params& params [[buffer(0)]], UNPACK buffers, constant unsigned& first_x [[buffer(30)]], \
      uint3 group [[threadgroup_position_in_grid]], unsigned wave [[simdgroup_index_in_threadgroup]],   \
      unsigned lane [[thread_index_in_simdgroup]]) {                                                    \
    threadgroup Shared shared;                                                                          \
    body(make_thread(wave* WAVE + lane, first_x + group.x, group.y, group.z), params, shared,           \
         UNPACK arguments);                                                                             \
  }

typedef unsigned short bf16;

struct Chunk {
  unsigned word[4];
};

FUNCTION void barrier() { metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup); }

FUNCTION float as_float(unsigned bits) { return as_type<float>(bits); }
FUNCTION unsigned as_bits(float value) { return as_type<unsigned>(value); }

FUNCTION float shuffle_xor(float value, int mask) {
  return as_float(metal::simd_shuffle_xor(as_bits(value), static_cast<unsigned short>(mask)));
}

// The fast forms are undefined for infinite results, which a sigmoid meets.
FUNCTION float maximum(float a, float b) { return metal::fmax(a, b); }
FUNCTION float square_root(float x) { return metal::precise::sqrt(x); }
FUNCTION float logarithm(float x) { return metal::precise::log(x); }
FUNCTION float power_of_two(float x) { return metal::precise::exp2(x); }

#define HAS_FROM_F16 1
FUNCTION float from_f16(unsigned bits) { return float(as_type<half>(static_cast<unsigned short>(bits))); }

FUNCTION Chunk to_chunk(uint4 words) { return {{words.x, words.y, words.z, words.w}}; }

FUNCTION uint4 to_words(Chunk chunk) {
  const uint4 words = {chunk.word[0], chunk.word[1], chunk.word[2], chunk.word[3]};
  return words;
}

FUNCTION Chunk load_chunk(device const void* from) {
  return to_chunk(*static_cast<device const uint4*>(from));
}
FUNCTION void store_chunk(device void* to, Chunk chunk) { *static_cast<device uint4*>(to) = to_words(chunk); }

// Templates, so that they differ from the two above also for a compiler that has no address spaces.
template <typename Value>
FUNCTION Chunk load_chunk(threadgroup const Value* from) {
  return to_chunk(*reinterpret_cast<threadgroup const uint4*>(from));
}

template <typename Value>
FUNCTION void store_chunk(threadgroup Value* to, Chunk chunk) {
  *reinterpret_cast<threadgroup uint4*>(to) = to_words(chunk);
}
