#pragma once

// What NVRTC gives a kernel without any header, as far as our prelude uses it.

#include "emulation/core/device.h"
#include "emulation/cuda/ptx.h"

#define __device__
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))

struct uint3 {
  unsigned x, y, z;
};

struct __align__(16) int4 {
  int x, y, z, w;
};

#define threadIdx (uint3{::temper::emulator::position().index, 0, 0})
#define blockDim (uint3{::temper::emulator::position().group_threads, 1, 1})
#define blockIdx (to_uint3(::temper::emulator::position().group))
#define gridDim (to_uint3(::temper::emulator::position().grid))

static inline uint3 to_uint3(const unsigned* values) { return {values[0], values[1], values[2]}; }

#define __syncthreads ::temper::emulator::group_barrier

static inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

static inline unsigned __byte_perm(unsigned x, unsigned y, unsigned selector) {
  const unsigned long bytes = x | static_cast<unsigned long>(y) << 32;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= unsigned(bytes >> (8 * (selector >> (4 * i) & 7)) & 0xff) << (8 * i);
  return result;
}

static inline float __shfl_xor_sync(unsigned members, float value, int mask) {
  using namespace temper::emulator;
  if (members != 0xffffffffU) fault("shuffles among part of a warp, which has no model");
  return __uint_as_float(shuffle(__float_as_uint(value), int(position().lane) ^ mask));
}

static inline int __shfl_sync(unsigned members, int value, int lane) {
  if (members != 0xffffffffU) temper::emulator::fault("shuffles among part of a warp, which has no model");
  return int(temper::emulator::shuffle(value, lane));
}

static inline unsigned long __cvta_generic_to_shared(const void* pointer) {
  return static_cast<const unsigned char*>(pointer) - temper::emulator::position().group_memory;
}

extern "C" {
float fmaxf(float a, float b);
float sqrtf(float x);
float logf(float x);
}
