#include "jobs/doctor.h"

#include "backend/cpu/cpu_backend.h"
#include "backend/devices/devices.h"
#include "support/support.h"

namespace temper {
namespace {

// On the GPU that $TEMPER_DEVICE names, real or emulated. The op cases are gpu_test's to run.
TEST(Doctor, TrainingAndGenerationPass) {
  const std::string device = environment("TEMPER_DEVICE").value_or("cpu");
  if (device == "cpu") GTEST_SKIP() << "set TEMPER_DEVICE, or run this under tests/emulation/emulate";
  const DoctorReport report = examine(*open_device({.device = device, .self_check = false}), *open_cpu(), {});
  for (const auto& [check, problem] : report.failed) ADD_FAILURE() << check << ": " << problem;
  EXPECT_EQ(report.passed, 2);
  EXPECT_GE(report.kernels.size(), 16);
}

}  // namespace
}  // namespace temper
