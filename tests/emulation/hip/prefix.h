#pragma once

// Clang's AMDGPU builtins, as far as our prelude uses them. As in clang, each exists only on its own chips.

#include "emulation/core/device.h"
#include "emulation/hip/matrix.h"

static inline unsigned __builtin_amdgcn_workitem_id_x() { return temper::emulator::position().index; }
static inline unsigned __builtin_amdgcn_workgroup_id_x() { return temper::emulator::position().group[0]; }
static inline unsigned __builtin_amdgcn_workgroup_id_y() { return temper::emulator::position().group[1]; }
static inline unsigned __builtin_amdgcn_workgroup_id_z() { return temper::emulator::position().group[2]; }

static inline void __builtin_amdgcn_fence(int /*order*/, const char* /*scope*/,
                                          const char* memory = "local") {
  if (__builtin_strcmp(memory, "local") != 0)
    temper::emulator::fault("has a fence that leaves group memory unordered");
}
static inline void __builtin_amdgcn_s_barrier() { temper::emulator::group_barrier(); }

static inline int __builtin_amdgcn_readfirstlane(int value) { return temper::emulator::shuffle(value, 0); }

// The address is in bytes, and wraps around.
static inline int __builtin_amdgcn_ds_bpermute(int address, int value) {
  return temper::emulator::shuffle(value, address / 4 & (temper::emulator::position().wave_lanes - 1));
}

// DPP's controls: a permutation of each four lanes, a rotation of each 16 and, from gfx10 on, an exchange in
// each 16.
static inline unsigned __builtin_amdgcn_update_dpp(unsigned /*old*/, unsigned value, int control, int rows,
                                                   int banks, bool /*bound*/) {
  const int lane = int(temper::emulator::position().lane);
  int source = -1;
  if (control <= 0xff) source = (lane & ~3) | (control >> lane % 4 * 2 & 3);
  if (control >= 0x121 && control <= 0x12f) source = (lane & ~15) | ((lane - control) & 15);
#if !defined(__GFX9__)
  if (control >= 0x160 && control <= 0x16f) source = lane ^ (control & 15);
#endif
  if (source < 0 || rows != 15 || banks != 15)
    temper::emulator::fault("uses the DPP control %x, which has no model", control);
  return temper::emulator::shuffle(value, source);
}

#if !defined(__GFX9__)
// Each lane reads one of the other 16, which four bits of the selectors choose.
static inline unsigned __builtin_amdgcn_permlanex16(unsigned /*old*/, unsigned value, unsigned low,
                                                    unsigned high, bool /*inactive*/, bool /*bound*/) {
  const unsigned lane = temper::emulator::position().lane;
  return temper::emulator::shuffle(
      value, int(((lane ^ 16) & ~15U) | ((lane % 16 < 8 ? low : high) >> lane % 8 * 4 & 15)));
}
#endif

static inline unsigned __builtin_amdgcn_perm(unsigned first, unsigned second, unsigned selector) {
  if ((selector & 0xf8f8f8f8U) != 0)
    temper::emulator::fault("asks v_perm_b32 for constants or signs, which have no model");
  const unsigned long bytes = static_cast<unsigned long>(first) << 32 | second;
  unsigned result = 0;
  for (int i = 0; i < 32; i += 8) result |= unsigned(bytes >> (selector >> i & 7) * 8 & 255) << i;
  return result;
}

static inline float __builtin_amdgcn_rcpf(float x) { return 1.0F / x; }

#if defined(__gfx950__)
// v_cvt_pk_bf16_f32 rounds to nearest, ties to even. The host's clang calls this for it, which GCC 12's
// runtime lacks.
// A half is returned in the same register, and returning a __bf16 would call this again.
extern "C" _Float16 __truncsfbf2(float value) {
  const unsigned bits = __builtin_bit_cast(unsigned, value);
  const unsigned rounded = value != value ? 0x7fc00000U : bits + 0x7fffU + (bits >> 16 & 1U);
  return __builtin_bit_cast(_Float16, static_cast<unsigned short>(rounded >> 16));
}
#endif

// v_exp_f32 gives no denormals.
static inline float __builtin_amdgcn_exp2f(float x) { return x < -126.0F ? 0.0F : __builtin_exp2f(x); }

namespace temper {
namespace amdgcn {

template <int kCount>
using Shorts = short __attribute__((ext_vector_type(kCount)));
using EightBf16 = __bf16 __attribute__((vector_size(16)));
using TwoInts = int __attribute__((ext_vector_type(2)));
template <int kCount>
using Floats = float __attribute__((ext_vector_type(kCount)));

template <class Factor, class Sums>
static inline Sums run_matrix(emulator::Model model, const Factor& a, const Factor& b, Sums c,
                              int modifiers = 0) {
  if (modifiers != 0) emulator::fault("uses an MFMA's broadcast or swizzle, which have no model");
  MatrixRegisters registers;
  __builtin_memcpy(registers.a, &a, sizeof(a));
  __builtin_memcpy(registers.b, &b, sizeof(b));
  __builtin_memcpy(registers.c, &c, sizeof(c));
  emulator::collective(model, &registers);
  __builtin_memcpy(&c, registers.c, sizeof(c));
  return c;
}

}  // namespace amdgcn
}  // namespace temper

#define EMULATED_MFMA(name, model, Factor)                                                                \
  static inline temper::amdgcn::Floats<4> name(Factor a, Factor b, temper::amdgcn::Floats<4> c, int cbsz, \
                                               int abid, int blgp) {                                      \
    return temper::amdgcn::run_matrix(temper::amdgcn::model, a, b, c, cbsz | abid | blgp);                \
  }
#define EMULATED_WMMA(name, model, Factor)                                                        \
  static inline temper::amdgcn::Floats<8> name(Factor a, Factor b, temper::amdgcn::Floats<8> c) { \
    return temper::amdgcn::run_matrix(temper::amdgcn::model, a, b, c);                            \
  }

#if defined(__gfx908__) || defined(__gfx90a__)
EMULATED_MFMA(__builtin_amdgcn_mfma_f32_16x16x8bf16, mfma_16x16x8, temper::amdgcn::Shorts<2>)
#endif
#if defined(__gfx950__)
EMULATED_MFMA(__builtin_amdgcn_mfma_f32_16x16x32_bf16, mfma_16x16x32, temper::amdgcn::EightBf16)
#endif
#if defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
EMULATED_MFMA(__builtin_amdgcn_mfma_f32_16x16x16bf16_1k, mfma_16x16x16, temper::amdgcn::Shorts<4>)
#endif
#if defined(__gfx942__)
EMULATED_MFMA(__builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8, mfma_16x16x32_fp8, long)
#endif
#if defined(__GFX11__)
EMULATED_WMMA(__builtin_amdgcn_wmma_f32_16x16x16_bf16_w32, wmma_gfx11, temper::amdgcn::Shorts<16>)
#endif
#if defined(__GFX12__)
EMULATED_WMMA(__builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12, wmma_gfx12_fp8, temper::amdgcn::TwoInts)
EMULATED_WMMA(__builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12, wmma_gfx12, temper::amdgcn::Shorts<8>)
#endif
