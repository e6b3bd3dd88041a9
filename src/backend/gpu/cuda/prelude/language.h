#pragma once

// The kernel language on CUDA. docs/kernels.md says what each name means.

#define DEVICE
#define GROUP
#define LOCAL
#define FUNCTION static __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

#define BUFFER(slot, Type) Type* buffer##slot  // NOLINT(bugprone-macro-parentheses): a declaration
// Group memory is dynamic, since static group memory stops at 48 KB. The driver reads its size from the
// module.
#define ENTRY(name, body, buffers, arguments)                                      \
  extern "C" {                                                                     \
  __device__ unsigned group_bytes = sizeof(Shared);                                \
  __global__ void __launch_bounds__(THREADS) name(Params params, UNPACK buffers) { \
    extern __shared__ __align__(16) unsigned char group_memory[];                  \
    body(make_thread(threadIdx.x, blockIdx.x, blockIdx.y, blockIdx.z), params,     \
         *reinterpret_cast<Shared*>(group_memory), UNPACK arguments);              \
  }                                                                                \
  }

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

FUNCTION Chunk load_chunk(const void* from) { return *static_cast<const Chunk*>(from); }
FUNCTION void store_chunk(void* to, Chunk chunk) { *static_cast<Chunk*>(to) = chunk; }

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
