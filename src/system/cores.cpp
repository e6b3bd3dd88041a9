#include "system/cores.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <set>
#include <thread>
#include <vector>

#include "base/integers.h"
#include "system/system_files.h"

#ifdef __APPLE__
#include <sys/sysctl.h>
#else
#include <sched.h>
#endif

namespace temper {
namespace {

std::optional<int> core_limit(const Path& folder) {
  auto quota = number_after(folder / "cpu.max");
  auto period = number_after(folder / "cpu.max", "", 1);
  if (!quota) {
    quota = number_after(folder / "cpu.cfs_quota_us");
    period = number_after(folder / "cpu.cfs_period_us");
  }
  if (!quota || period.value_or(0) == 0) return std::nullopt;
  return std::max<int64_t>(1, ceil_div(*quota, *period));
}

#ifdef __APPLE__

int physical_cores() {
  const auto read = [](size_t level, const char* key, void* to, size_t size) {
    return sysctlbyname(fmt::format("hw.perflevel{}.{}", level, key).c_str(), to, &size, nullptr, 0) == 0;
  };
  std::vector<CoreLevel> levels;
  for (int cores = 0; read(levels.size(), "physicalcpu", &cores, sizeof(cores));) {
    std::array<char, 64> name{};
    read(levels.size(), "name", name.data(), name.size() - 1);
    levels.push_back({name.data(), cores});
  }
  return performance_cores(levels);
}

#else

int physical_cores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return 0;
  // Two threads of one core share its multipliers, which one thread already fills.
  std::set<std::string> distinct;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    const Path siblings = fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu);
    distinct.insert(text_after(siblings).value_or(std::to_string(cpu)));
  }
  return static_cast<int>(distinct.size());
}

#endif

}  // namespace

int usable_cores() {
  int cores = physical_cores();
  if (cores == 0) cores = std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
  return std::min(cores, cgroup_cores().value_or(cores));
}

std::optional<int> cgroup_cores(const Path& root) {
  std::optional<int> fewest;
  for (const Path& folder : cgroup_folders(root, "cpu")) {
    if (const auto cores = core_limit(folder)) fewest = std::min(*cores, fewest.value_or(*cores));
  }
  return fewest;
}

// An M5 Pro has "Super" and "Performance" cores, and earlier chips "Performance" and "Efficiency" ones.
int performance_cores(std::span<const CoreLevel> levels) {
  int cores = 0;
  for (const CoreLevel& level : levels) {
    if (cores == 0 || !(level.name.empty() || level.name == "Efficiency")) cores += level.cores;
  }
  return cores;
}

}  // namespace temper
