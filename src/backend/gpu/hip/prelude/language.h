#pragma once

// The kernel language on HIP. docs/kernels.md says what each name means. It is made of the compiler's
// builtins alone, so it does not depend on any release's headers, and plain clang compiles it too.

#define DEVICE
#define GROUP
#define LOCAL
#define TABLE static const __attribute__((device))
#define FUNCTION static inline __attribute__((device, always_inline))
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

// NOLINTNEXTLINE(bugprone-macro-parentheses): a type cannot be put in parentheses
#define BUFFER(slot, Type) Type* buffer##slot
// Matrix instructions ignore which lanes are active, so the compiler must know that a branch on the wave's
// index takes the whole wave: readfirstlane tells it. The last brace closes the namespace below.
#define ENTRY(name, body, buffers, arguments)                                                     \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(THREADS, THREADS))) void name(    \
      Params params, UNPACK buffers) {                                                            \
    __attribute__((shared)) Shared group_memory;                                                  \
    Thread t = make_thread(__builtin_amdgcn_workitem_id_x(), __builtin_amdgcn_workgroup_id_x(),   \
                           __builtin_amdgcn_workgroup_id_y(), __builtin_amdgcn_workgroup_id_z()); \
    t.wave = __builtin_amdgcn_readfirstlane(t.wave);                                              \
    body(t, params, group_memory, UNPACK arguments);                                              \
  }                                                                                               \
  }

// hipRTC puts its own header first. In here, our names hide whatever a release declares there.
namespace kernel {

typedef unsigned short bf16;

struct alignas(16) Chunk {
  unsigned word[4];
};

FUNCTION void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

FUNCTION float as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
FUNCTION unsigned as_bits(float value) { return __builtin_bit_cast(unsigned, value); }
FUNCTION float maximum(float a, float b) { return __builtin_fmaxf(a, b); }
FUNCTION float square_root(float x) { return __builtin_sqrtf(x); }
FUNCTION float logarithm(float x) { return __builtin_logf(x); }
FUNCTION float power_of_two(float x) { return __builtin_amdgcn_exp2f(x); }

// ds_bpermute addresses lanes in bytes.
FUNCTION float shuffle_xor(float value, int mask) {
  const int lane = __builtin_amdgcn_workitem_id_x() % WAVE;
  return as_float(__builtin_amdgcn_ds_bpermute(4 * (lane ^ mask), as_bits(value)));
}

// As a vector, a chunk moves in one instruction.
typedef unsigned ChunkVector __attribute__((vector_size(16)));

FUNCTION Chunk load_chunk(const void* from) {
  const ChunkVector words = *static_cast<const ChunkVector*>(from);
  return {{words[0], words[1], words[2], words[3]}};
}

FUNCTION void store_chunk(void* to, Chunk chunk) {
  *static_cast<ChunkVector*>(to) = ChunkVector{chunk.word[0], chunk.word[1], chunk.word[2], chunk.word[3]};
}
