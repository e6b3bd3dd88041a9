// The GPUs' sensors are tested beside their stand-in drivers, in tests/emulation.

#include "backend/devices/sensors.h"

#include <future>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/cpu_sensor.h"
#include "support/support.h"

namespace temper {
namespace {

class CpuSensors : public ::testing::Test {
 protected:
  void write(const std::string& name, const std::string& text) const {
    make_folders((root.path() / name).parent_path());
    root.write(name, text + "\n");
  }

  void zone(const std::string& folder, const std::string& name, int64_t microjoules) const {
    write("sys/class/powercap/" + folder + "/name", name);
    write("sys/class/powercap/" + folder + "/energy_uj", std::to_string(microjoules));
    write("sys/class/powercap/" + folder + "/max_energy_range_uj", "100000000");
  }

  TemporaryFolder root;
};

TEST_F(CpuSensors, LoadCountsWaitingAsIdleAndGuestsOnce) {
  write("proc/stat", "cpu  100 10 50 1000 40 0 0 0 30 0\ncpu0 1 1 1 1 1 1 1 1 1 1");
  const cpu::Counters before = cpu::read_counters(root.path());
  write("proc/stat", "cpu  140 15 60 1100 80 2 2 1 70 0\ncpu0 1 1 1 1 1 1 1 1 1 1");
  const cpu::Counters after = cpu::read_counters(root.path());
  EXPECT_EQ(cpu::rates_between(before, after, 1).load_percent, 30);
  EXPECT_FALSE(cpu::rates_between(after, after, 1).load_percent);
  EXPECT_FALSE(cpu::rates_between(after, before, 1).load_percent);
  EXPECT_FALSE(cpu::rates_between(before, after, 1).power_watts);
}

TEST_F(CpuSensors, PowerAddsEachPackageOnceAndSurvivesAWrap) {
  const auto counters = [&](int64_t first, int64_t second) {
    zone("intel-rapl:0", "package-0", first);
    zone("intel-rapl-mmio:0", "package-0", first);
    zone("intel-rapl:0:0", "core", first);
    zone("intel-rapl:1", "package-1", second);
    return cpu::read_counters(root.path());
  };
  const cpu::Counters before = counters(5000000, 99000000);
  const cpu::Counters after = counters(45000000, 19000000);
  EXPECT_EQ(cpu::rates_between(before, after, 0.5).power_watts, 120);
  EXPECT_FALSE(cpu::rates_between({}, after, 0.5).power_watts);
}

TEST_F(CpuSensors, TemperatureIsTheHottestPackagesAndNoDisks) {
  EXPECT_FALSE(cpu::temperature(root.path()));
  int index = 0;
  for (const auto& [name, value] :
       {std::pair{"nvme", "90000"}, {"coretemp", "61500"}, {"coretemp", "48000"}, {"k10temp", "N/A"}}) {
    const std::string monitor = "sys/class/hwmon/hwmon" + std::to_string(index++);
    write(monitor + "/name", name);
    write(monitor + "/temp1_input", value);
  }
  EXPECT_EQ(cpu::temperature(root.path()), 61.5);
}

TEST(Sensors, ReadThisMachineFromSeveralThreads) {
  Sensors sensors;
  auto other = std::async(std::launch::async, [&] { return sensors.read("cpu"); });
  for (const Reading& reading : {sensors.read("cpu"), other.get()}) {
    EXPECT_EQ(reading.memory_total_bytes, describe_cpu().memory_bytes);
    EXPECT_GT(reading.memory_used_bytes, 0);
    EXPECT_LE(reading.memory_used_bytes, reading.memory_total_bytes);
    EXPECT_LE(reading.load_percent, 100);
  }
}

TEST(Sensors, KnowNothingOfADeviceThatIsNotThere) {
  Sensors sensors;
  for (const char* id :
       {"", "auto", "cpu:0", "cuda:", "cuda:-1", "cuda:4000", "rocm:99999999999999999999", "tpu"}) {
    const Reading reading = sensors.read(id);
    EXPECT_FALSE(reading.memory_total_bytes || reading.load_percent) << id;
  }
}

}  // namespace
}  // namespace temper
