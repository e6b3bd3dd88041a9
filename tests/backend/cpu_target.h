#pragma once

#include "backend/cpu/simd_targets.h"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <string>
#include <vector>

namespace temper {

// Runs once for each instruction set that is both compiled and present.
class OnEachCpuTarget : public ::testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override {
    int64_t targets = GetParam();
#if HWY_ARCH_X86
    // Products of bytes take AVX3_DL or else AVX2.
    if (targets == HWY_AVX3) targets |= hwy::SupportedTargets() & (HWY_AVX3_DL | HWY_AVX2);
#endif
    hwy::SetSupportedTargetsForTest(targets);
  }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

inline auto cpu_targets() { return ::testing::ValuesIn(hwy::SupportedAndGeneratedTargets()); }
inline std::string cpu_target_name(const ::testing::TestParamInfo<int64_t>& target) {
  return hwy::TargetName(target.param);
}

}  // namespace temper
