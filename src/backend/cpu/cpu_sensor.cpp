#include "backend/cpu/cpu_sensor.h"

#include <algorithm>
#include <array>
#include <sstream>
#include <thread>

#include "base/stopwatch.h"
#include "system/machine.h"
#include "system/system_files.h"

#ifdef __APPLE__
#include <mach/mach.h>
#endif

namespace temper::cpu {
namespace {

// Systems count in ticks of 10 ms, so a shorter mean says little. A longer one is stale.
constexpr std::chrono::duration<double> kShortestMean(0.1);
constexpr double kLongestMeanSeconds = 10;

Counters read_ticks([[maybe_unused]] const Path& root) {
#ifdef __APPLE__
  if (root == "/") {
    static const mach_port_t host = mach_host_self();
    host_cpu_load_info_data_t load{};
    mach_msg_type_number_t count = HOST_CPU_LOAD_INFO_COUNT;
    if (host_statistics(host, HOST_CPU_LOAD_INFO, reinterpret_cast<host_info_t>(&load), &count) !=
        KERN_SUCCESS)
      return {};
    const auto& ticks = load.cpu_ticks;
    return {int64_t{ticks[CPU_STATE_USER]} + ticks[CPU_STATE_NICE] + ticks[CPU_STATE_SYSTEM],
            ticks[CPU_STATE_IDLE]};
  }
#endif
  // The fields after these count guests' time again.
  std::array<int64_t, 8> ticks{};
  std::istringstream line(text_after(root / "proc/stat", "cpu ").value_or(""));
  for (int64_t& each : ticks) line >> each;
  const auto [user, nice, system, idle, waiting, interrupts, soft_interrupts, stolen] = ticks;
  return {user + nice + system + interrupts + soft_interrupts + stolen, idle + waiting};
}

}  // namespace

Counters read_counters(const Path& root) {
  Counters counters = read_ticks(root);
  // AMD's processors are here too. Other zones are parts of a package, or the same package by another route.
  for (const Path& zone : entries_of(root / "sys/class/powercap")) {
    if (!zone.filename().string().starts_with("intel-rapl:") || !text_after(zone / "name", "package"))
      continue;
    if (const auto energy = number_after(zone / "energy_uj"))
      counters.packages[zone] = {*energy, number_after(zone / "max_energy_range_uj").value_or(0)};
  }
  return counters;
}

Reading rates_between(const Counters& before, const Counters& after, double seconds) {
  Reading rates;
  const int64_t busy = after.busy_ticks - before.busy_ticks;
  const int64_t idle = after.idle_ticks - before.idle_ticks;
  if (busy >= 0 && idle >= 0 && busy + idle > 0)
    rates.load_percent = 100 * static_cast<double>(busy) / static_cast<double>(busy + idle);

  int64_t microjoules = 0;
  for (const auto& [zone, energy] : after.packages) {
    const auto earlier = before.packages.find(zone);
    if (earlier == before.packages.end()) return rates;
    const int64_t used = energy.microjoules - earlier->second.microjoules;
    microjoules += used < 0 ? used + energy.range : used;
  }
  // A virtual machine may have counters that stand still.
  if (microjoules > 0) rates.power_watts = static_cast<double>(microjoules) / 1e6 / seconds;
  return rates;
}

std::optional<double> temperature(const Path& root) {
  std::optional<double> hottest;
  for (const Path& monitor : entries_of(root / "sys/class/hwmon")) {
    const auto name = text_after(monitor / "name");
    if (name == "coretemp" || name == "k10temp" || name == "zenpower" || name == "cpu_thermal")
      hottest = std::max(hottest, quantity_in(monitor / "temp1_input", 1e3));
  }
  return hottest;
}

Sensor open_sensor() {
  return [counters = std::optional<Counters>(), since = Stopwatch(), rates = Reading()]() mutable -> Reading {
    if (!counters || since.seconds() > kLongestMeanSeconds) {
      counters = read_counters();
      since = {};
      std::this_thread::sleep_for(kShortestMean);
    }
    if (const double seconds = since.seconds(); seconds >= kShortestMean.count()) {
      Counters now = read_counters();
      rates = rates_between(*counters, now, seconds);
      counters = std::move(now);
      since = {};
    }
    const Memory memory = usable_memory();
    return {memory.total - memory.available, memory.total, rates.load_percent, temperature(),
            rates.power_watts};
  };
}

}  // namespace temper::cpu
