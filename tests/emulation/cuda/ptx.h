#pragma once

#include "emulation/core/device.h"

// Models of PTX instructions. Each is named after its opcode, with underscores for dots, and takes its
// operands in PTX's order. This is compiled with every kernel.
namespace temper {
namespace ptx {

// An input operand, by its constraint letter. As in NVRTC, its size must be the register's.
template <class T>
unsigned input_r(T value) {
  static_assert(sizeof(T) == 4 && T(0.5) == 0, "the constraint r takes a 32-bit integer");
  return value;
}

template <class T>
float input_f(T value) {
  static_assert(__is_same(T, float), "the constraint f takes a float");
  return value;
}

inline const void* input_l(const void* pointer) { return pointer; }
inline unsigned long input_l(unsigned long value) { return value; }

template <int kValue>
struct Immediate {
  static constexpr int value = kValue;
};

template <class T>
struct FourResults {
  T &x, &y, &z, &w;
};

template <class T, int kCount>
struct Vector {
  T at[kCount];
};

struct SharedAddress {
  unsigned offset;
};

struct GlobalAddress {
  const void* pointer;
};

inline SharedAddress address(unsigned offset) { return {offset}; }
inline GlobalAddress address(const void* pointer) { return {pointer}; }

void ex2_approx_ftz_f32(float& d, float a);
void rcp_approx_ftz_f32(float& d, float a);
void cvt_f32_f16(float& d, unsigned a);

// The chip ignores a bad address. Here it is a fault, since it would be a mistake.
inline void prefetch_global_L2(GlobalAddress a) {
  static_cast<void>(*static_cast<const volatile char*>(a.pointer));
}

struct alignas(16) FourWords {
  unsigned at[4];
};

inline void ld_global_cs_v4_u32(const FourResults<unsigned>& d, GlobalAddress a) {
  const FourWords words = *static_cast<const FourWords*>(a.pointer);
  d.x = words.at[0];
  d.y = words.at[1];
  d.z = words.at[2];
  d.w = words.at[3];
}

inline void st_global_cs_v4_u32(GlobalAddress a, FourWords words) {
  *static_cast<FourWords*>(const_cast<void*>(a.pointer)) = words;
}

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
// Kernels run one at a time.
inline void griddepcontrol_launch_dependents() {}
inline void griddepcontrol_wait() {}
#endif

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800

void cvt_rn_bf16x2_f32(unsigned& d, float a, float b);

void cp_async_cg_shared_global(SharedAddress to, GlobalAddress from, unsigned size, unsigned source_size);
void cp_async_commit_group();
void cp_async_wait_group(unsigned pending);

EMULATOR_UNMERGED void ldmatrix_sync_aligned_m8n8_x4_shared_b16(const FourResults<unsigned>& d,
                                                                SharedAddress row);
EMULATOR_UNMERGED void ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16(const FourResults<unsigned>& d,
                                                                      SharedAddress row);

EMULATOR_UNMERGED void mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32(const FourResults<float>& d,
                                                                           Vector<unsigned, 4> a,
                                                                           Vector<unsigned, 2> b,
                                                                           Vector<float, 4> c);

#endif

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 890

void cvt_rn_satfinite_e4m3x2_f32(unsigned short& d, float a, float b);

EMULATOR_UNMERGED void mma_sync_aligned_m16n8k32_row_col_f32_e4m3_e4m3_f32(const FourResults<float>& d,
                                                                           Vector<unsigned, 4> a,
                                                                           Vector<unsigned, 2> b,
                                                                           Vector<float, 4> c);

#endif

#if !defined(__CUDA_ARCH__) || defined(__CUDA_ARCH_FEAT_SM90_ALL)

// The registers of a result, which are one array.
template <int kColumns>
struct WideResults {
  template <class... Rest>
  WideResults(float& first, Rest&... /*rest*/) : at(&first) {
    static_assert(1 + sizeof...(Rest) == kColumns / 2, "each thread has two results of every four columns");
  }
  float* at;
};

// A product happens only when it is waited for, so that a factor that is overwritten too soon shows.
void wgmma_mma_async_sync_aligned_m64n256k16_f32_bf16_bf16(WideResults<256> d, unsigned long a,
                                                           unsigned long b, int scale_d, int scale_a,
                                                           int scale_b, int transpose_a, int transpose_b);
void wgmma_mma_async_sync_aligned_m64n64k16_f32_bf16_bf16(WideResults<64> d, unsigned long a, unsigned long b,
                                                          int scale_d, int scale_a, int scale_b,
                                                          int transpose_a, int transpose_b);
EMULATOR_UNMERGED void wgmma_mma_async_sync_aligned_m64n64k16_f32_bf16_bf16(WideResults<64> d,
                                                                            Vector<unsigned, 4> a,
                                                                            unsigned long b, int scale_d,
                                                                            int scale_a, int scale_b,
                                                                            int transpose_b);
void wgmma_commit_group_sync_aligned();
void wgmma_wait_group_sync_aligned(unsigned pending);
inline void wgmma_fence_sync_aligned() {}
inline void fence_proxy_async_shared__cta() {}

#endif

}  // namespace ptx
}  // namespace temper
