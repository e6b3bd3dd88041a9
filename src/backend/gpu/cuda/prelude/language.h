#pragma once

// The kernel language on CUDA. docs/kernels.md says what each name means.

#define DEVICE
#define GROUP
#define LOCAL
#define TABLE static __device__ const
#define FUNCTION static __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

#define BUFFER(slot, Type) Type* buffer##slot  // NOLINT(bugprone-macro-parentheses): a declaration
// Group memory is dynamic, since static group memory stops at 48 KB. The driver reads its size from the
// module.
#define ENTRY(name, body, buffers, arguments)                                                       \
  extern "C" {                                                                                      \
  __device__ unsigned group_bytes = sizeof(Shared);                                                 \
  __global__ void __launch_bounds__(THREADS, RESIDENT_GROUPS) name(Params params, UNPACK buffers) { \
    extern __shared__ __align__(1024) unsigned char group_memory[];                                 \
    const Thread t = make_thread(threadIdx.x, blockIdx.x, blockIdx.y, blockIdx.z);                  \
    admit_next_kernel();                                                                            \
    warm_up(t, params, UNPACK arguments);                                                           \
    await_last_kernel();                                                                            \
    body(t, params, *reinterpret_cast<Shared*>(group_memory), UNPACK arguments);                    \
  }                                                                                                 \
  }

#ifndef RESIDENT_GROUPS
#define RESIDENT_GROUPS 0  // the compiler's choice
#endif

// Programmatic dependent launch. The driver lets a kernel start early only if its module has this variable,
// and until the wait a kernel only prefetches, and reads what no kernel writes.
// A kernel that writes FP8's scales takes no part, since cuBLASLt does not promise to wait before it reads
// them.
#if __CUDA_ARCH__ >= 900 && !ROUNDS_TO_FP8
extern "C" {
__device__ unsigned starts_early = 1;  // NOLINT(misc-definitions-in-headers): a module has one text
}
FUNCTION void admit_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }
FUNCTION void await_last_kernel() { asm volatile("griddepcontrol.wait;" : : : "memory"); }
#else
FUNCTION void admit_next_kernel() {}
FUNCTION void await_last_kernel() {}
#endif

// For kernels that have no warm_up of their own.
template <typename... Arguments>
FUNCTION void warm_up(Arguments... /*arguments*/) {}

typedef unsigned short bf16;

struct alignas(16) Chunk {
  unsigned word[4];
};

FUNCTION void barrier() { __syncthreads(); }
FUNCTION float shuffle_xor(float value, int mask) { return __shfl_xor_sync(0xffffffffU, value, mask); }

FUNCTION float as_float(unsigned bits) { return __uint_as_float(bits); }
FUNCTION unsigned as_bits(float value) { return __float_as_uint(value); }
FUNCTION float maximum(float a, float b) { return fmaxf(a, b); }
FUNCTION float square_root(float x) { return sqrtf(x); }
FUNCTION float logarithm(float x) { return logf(x); }

FUNCTION float power_of_two(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

#define HAS_RECIPROCAL 1
FUNCTION float reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

#define HAS_FROM_F16 1
FUNCTION float from_f16(unsigned bits) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "r"(bits));
  return result;
}

// The selector's digits choose the result's bytes: 0 to 3 from `word`, and 4 to 7 from `into`.
#define HAS_PLACE_BYTE 1
FUNCTION unsigned place_byte(unsigned word, int i, unsigned into, int place) {
  return __byte_perm(word, into, (0x7654U & ~(15U << (4 * place))) | (unsigned(i) << (4 * place)));
}

#define HAS_SAME_IN_WAVE 1
FUNCTION int same_in_wave(int value) { return __shfl_sync(0xffffffffU, value, 0); }

#define HAS_PREFETCH 1
FUNCTION void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" : : "l"(address)); }

FUNCTION Chunk load_chunk(const void* from) { return *static_cast<const Chunk*>(from); }
FUNCTION void store_chunk(void* to, Chunk chunk) { *static_cast<Chunk*>(to) = chunk; }

#define HAS_STREAMING 1
FUNCTION Chunk load_streaming(const void* from) {
  Chunk chunk;
  asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(chunk.word[0]), "=r"(chunk.word[1]), "=r"(chunk.word[2]), "=r"(chunk.word[3])
               : "l"(from)
               : "memory");
  return chunk;
}

FUNCTION void store_streaming(void* to, Chunk chunk) {
  asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(to), "r"(chunk.word[0]), "r"(chunk.word[1]), "r"(chunk.word[2]), "r"(chunk.word[3])
               : "memory");
}

#if __CUDA_ARCH__ >= 890
#define HAS_PACK_E4M3 1
FUNCTION unsigned pack_e4m3(float low, float high) {
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}
#endif

#if __CUDA_ARCH__ >= 800

#define HAS_PACK_BF16 1
FUNCTION unsigned pack_bf16(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

FUNCTION unsigned group_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

#define HAS_ASYNC_COPY 1
FUNCTION void copy_async(bf16* to, const bf16* from, int count) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(group_address(to)), "l"(from), "r"(2 * count)
               : "memory");
}

FUNCTION void commit_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }

template <int kPending>
FUNCTION void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
}

#endif
