#include "backend/devices/devices.h"

#include "support/support.h"

namespace temper {
namespace {

std::vector<std::string> devices_of_four(const std::vector<BackendSurvey>& backends,
                                         const std::string& device) {
  std::vector<std::string> ids(4);
  for (int place = 0; place < 4; ++place)
    ids[place] = choose_device(backends, device_for_process(backends, device, place)).device.id;
  return ids;
}

TEST(Sharing, ProcessesTakeOneVendorsDiscreteGpusInTurn) {
  const BackendSurvey host{"cpu", {{{"cpu", "", 512}}}};
  const std::vector<BackendSurvey> backends{
      {"cuda", {{{"cuda:0", "", 24}, {"cuda:1", "", 80}, {"cuda:3", "", 80}}}},
      {"rocm", {{{"rocm:0", "", 96, true}, {"rocm:1", "", 16}}}},
      host};
  EXPECT_THAT(devices_of_four(backends, "auto"), ElementsAre("cuda:1", "cuda:3", "cuda:0", "cuda:1"));
  EXPECT_THAT(devices_of_four(backends, "rocm"), ::testing::Each("rocm:1"));
  EXPECT_THAT(devices_of_four(backends, "cuda:0"), ::testing::Each("cuda:0"));
  EXPECT_THAT(devices_of_four(backends, "cpu"), ::testing::Each("cpu"));
  EXPECT_THAT(devices_of_four({{"metal", {{{"metal", "", 24, true}}}}, host}, "auto"),
              ::testing::Each("metal"));
  EXPECT_THAT(error_of([&] { device_for_process(backends, "cuda:2", 1); }),
              HasSubstr("cuda:2 is not available"));
}

}  // namespace
}  // namespace temper
