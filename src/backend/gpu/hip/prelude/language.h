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

// These chips have one file of 512 registers for each lane of a SIMD. Held to half of it, a kernel leaves
// room for a second wave, and the compiler keeps its sums where other instructions reach them without a move.
#if defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
#define LEAST_WAVES 2
#else
#define LEAST_WAVES 1
#endif

// NOLINTNEXTLINE(bugprone-macro-parentheses): a type cannot be put in parentheses
#define BUFFER(slot, Type) Type* buffer##slot
// Matrix instructions ignore which lanes are active, so the compiler must know that a branch on the wave's
// index takes the whole wave: readfirstlane tells it. The last brace closes the namespace below.
#define ENTRY(name, body, buffers, arguments)                                                     \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(THREADS, THREADS),                \
                            amdgpu_waves_per_eu(LEAST_WAVES))) void                               \
  name(Params params, UNPACK buffers) {                                                           \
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

// A fence on all memory waits for loads that were started early, and on RDNA also invalidates the cache.
// Snapshots from before clang 19.1, as in ROCm 6.4, may not know the second argument.
#if __clang_major__ * 100 + __clang_minor__ >= 1901
#define FENCED "workgroup", "local"
#else
#define FENCED "workgroup"
#endif

FUNCTION void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, FENCED);
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, FENCED);
}

FUNCTION float as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
FUNCTION unsigned as_bits(float value) { return __builtin_bit_cast(unsigned, value); }
FUNCTION float maximum(float a, float b) { return __builtin_fmaxf(a, b); }
FUNCTION float square_root(float x) { return __builtin_sqrtf(x); }
FUNCTION float logarithm(float x) { return __builtin_logf(x); }
FUNCTION float power_of_two(float x) { return __builtin_amdgcn_exp2f(x); }

#define HAS_RECIPROCAL 1
FUNCTION float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

#define HAS_FROM_F16 1
FUNCTION float from_f16(unsigned bits) {
  return __builtin_bit_cast(_Float16, static_cast<unsigned short>(bits));
}

// The selector's bytes choose the result's: 0 to 3 from the second word, and 4 to 7 from the first.
#define HAS_JOIN_HALVES 1
FUNCTION unsigned join_high_halves(unsigned low, unsigned high) {
  return __builtin_amdgcn_perm(high, low, 0x07060302U);
}
FUNCTION unsigned join_low_halves(unsigned low, unsigned high) {
  return __builtin_amdgcn_perm(high, low, 0x05040100U);
}

#if defined(__gfx950__)
#define HAS_PACK_BF16 1
FUNCTION unsigned pack_bf16(float low, float high) {
  typedef float TwoFloats __attribute__((vector_size(8)));
  typedef __bf16 Pair __attribute__((vector_size(4)));
  return __builtin_bit_cast(unsigned, __builtin_convertvector(TwoFloats{low, high}, Pair));
}
#endif

#define HAS_SAME_IN_WAVE 1
FUNCTION int same_in_wave(int value) { return __builtin_amdgcn_readfirstlane(value); }

// A DPP move, within each row of 16 lanes.
template <int kControl>
FUNCTION float move_in_rows(float value) {
  return as_float(__builtin_amdgcn_update_dpp(0U, as_bits(value), kControl, 15, 15, true));
}

// Masks are constants once this is inlined. ds_bpermute goes through group memory's hardware, and addresses
// lanes in bytes.
FUNCTION float shuffle_xor(float value, int mask) {
  enum { kSwapNeighbours = 0xb1, kSwapPairs = 0x4e, kRotateRow = 0x120, kXorInRow = 0x160 };
  if (mask == 1) return move_in_rows<kSwapNeighbours>(value);
  if (mask == 2) return move_in_rows<kSwapPairs>(value);
  if (mask == 8) return move_in_rows<kRotateRow + 8>(value);
#if WAVE == 32
  if (mask == 4) return move_in_rows<kXorInRow + 4>(value);
  if (mask == 16)
    return as_float(__builtin_amdgcn_permlanex16(0U, as_bits(value), 0x76543210U, 0xfedcba98U, false, true));
#endif
  const int lane = __builtin_amdgcn_workitem_id_x() % WAVE;
  return as_float(__builtin_amdgcn_ds_bpermute(4 * (lane ^ mask), as_bits(value)));
}

// As a vector, a chunk moves in one instruction.
typedef unsigned ChunkVector __attribute__((vector_size(16)));

FUNCTION Chunk to_chunk(ChunkVector words) { return {{words[0], words[1], words[2], words[3]}}; }
FUNCTION ChunkVector to_words(Chunk chunk) {
  return ChunkVector{chunk.word[0], chunk.word[1], chunk.word[2], chunk.word[3]};
}

FUNCTION Chunk load_chunk(const void* from) { return to_chunk(*static_cast<const ChunkVector*>(from)); }
FUNCTION void store_chunk(void* to, Chunk chunk) { *static_cast<ChunkVector*>(to) = to_words(chunk); }

#define HAS_STREAMING 1
FUNCTION Chunk load_streaming(const void* from) {
  return to_chunk(__builtin_nontemporal_load(static_cast<const ChunkVector*>(from)));
}
FUNCTION void store_streaming(void* to, Chunk chunk) {
  __builtin_nontemporal_store(to_words(chunk), static_cast<ChunkVector*>(to));
}
