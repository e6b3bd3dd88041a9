#include "backend/devices/devices.h"
#include "base/integers.h"
#include "support/support.h"

namespace temper {
namespace {

const BackendSurvey kCpu{"cpu", {{{"cpu", "Ryzen", 128 * kGiB}}}};
const BackendSurvey kNoCuda{"cuda", {{}, "no NVIDIA driver"}};
const BackendSurvey kRadeons{"rocm",
                             {{{"rocm:0", "780M", 64 * kGiB, true}, {"rocm:1", "RX 7600", 8 * kGiB}}}};

TEST(DeviceChoice, ADiscreteGpuComesBeforeALargerIntegratedOne) {
  for (const char* wanted : {"auto", "rocm"}) {
    const DeviceChoice choice = choose_device({kNoCuda, kRadeons, kCpu}, wanted);
    EXPECT_EQ(choice.device.id, "rocm:1");
    EXPECT_THAT(choice.reason, HasSubstr("discrete"));
  }
  EXPECT_EQ(choose_device({kNoCuda, kRadeons, kCpu}, "rocm:0").device.id, "rocm:0");
  EXPECT_EQ(choose_device({{"cuda", {{{"cuda:0", "RTX", 12 * kGiB}}}}, kRadeons, kCpu}, "auto").device.id,
            "cuda:0");
}

TEST(DeviceChoice, TheCpuIsNeverTakenUnsaid) {
  const DeviceChoice choice = choose_device({kNoCuda, kCpu}, "auto");
  EXPECT_EQ(choice.device.id, "cpu");
  EXPECT_THAT(choice.reason, HasSubstr("no usable GPU"));
  EXPECT_THAT(error_of([] { choose_device({kNoCuda, kRadeons, kCpu}, "cuda"); }),
              HasSubstr("no NVIDIA driver"));
  EXPECT_THAT(error_of([] { choose_device({kNoCuda, kRadeons, kCpu}, "rocm:2"); }),
              HasSubstr("rocm:1 (RX 7600)"));
}

TEST(DeviceChoice, KnowsTheNamesOfDevices) {
  for (const char* name : {"auto", "cpu", "metal", "rocm", "cuda:12"})
    EXPECT_TRUE(is_device_name(name)) << name;
  for (const char* name : {"", "gpu", "cuda:", "cuda:-1", "cpu:0", "cuda:0:0"})
    EXPECT_FALSE(is_device_name(name)) << name;
}

}  // namespace
}  // namespace temper
