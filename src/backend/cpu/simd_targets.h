#pragma once

// Comes before any Highway header. Kernels are compiled for AVX-512, AVX2, NEON and whatever the compiler may
// assume of every processor. SVE is left out because its vectors cannot be array elements.
#ifndef TEMPER_AVX512_TARGET
#define TEMPER_AVX512_TARGET HWY_AVX3
#endif
#define HWY_DISABLED_TARGETS                                                                                 \
  (~(TEMPER_AVX512_TARGET | HWY_AVX2 | HWY_NEON | HWY_BASELINE_TARGETS) | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | \
   HWY_SVE2_128)
