#include "backend/cpu/machine.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <memory>
#include <set>
#include <thread>
#include <vector>

#include "backend/cpu/system_files.h"
#include "base/error.h"
#include "base/integers.h"

#ifdef __APPLE__
#include <mach/mach.h>
#include <sys/sysctl.h>
#else
#include <sched.h>
#include <sys/mman.h>
#endif

namespace temper::cpu {
namespace {

// This process's group and its ancestors. A container may see only the topmost.
std::vector<Path> cgroup_folders(const Path& root, const std::string& controller) {
  std::vector<Path> folders;
  std::ifstream stream(root / "proc/self/cgroup");
  for (std::string id, controllers, group; std::getline(stream, id, ':') &&
                                           std::getline(stream, controllers, ':') &&
                                           std::getline(stream, group);) {
    const bool is_version_2 = controllers.empty();
    if (!is_version_2 &&
        fmt::format(",{},", controllers).find(fmt::format(",{},", controller)) == std::string::npos) {
      continue;
    }
    folders.push_back(root / "sys/fs/cgroup" / (is_version_2 ? "" : controller));
    for (const Path& part : Path(group).relative_path()) folders.push_back(folders.back() / part);
  }
  return folders;
}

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

std::optional<Memory> memory_limit(const Path& folder) {
  const bool is_version_2 = text_after(folder / "memory.max").has_value();
  const auto limit = number_after(folder / (is_version_2 ? "memory.max" : "memory.limit_in_bytes"));
  if (!limit) return std::nullopt;
  int64_t used =
      number_after(folder / (is_version_2 ? "memory.current" : "memory.usage_in_bytes")).value_or(0);
  for (const char* key : {"active_file ", "inactive_file "}) {
    used -= number_after(folder / "memory.stat", fmt::format("{}{}", is_version_2 ? "" : "total_", key))
                .value_or(0);
  }
  return Memory{*limit, *limit - std::clamp<int64_t>(used, 0, *limit)};
}

Memory tighter(const Memory& a, const Memory& b) {
  return {std::min(a.total, b.total), std::min(a.available, b.available)};
}

int64_t physical_bytes() { return int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE); }

int logical_cores() { return std::max(1, static_cast<int>(std::thread::hardware_concurrency())); }

}  // namespace

CgroupLimits cgroup_limits(const Path& root) {
  CgroupLimits limits;
  for (const Path& folder : cgroup_folders(root, "cpu")) {
    if (const auto cores = core_limit(folder)) limits.cores = std::min(*cores, limits.cores.value_or(*cores));
  }
  for (const Path& folder : cgroup_folders(root, "memory")) {
    if (const auto memory = memory_limit(folder))
      limits.memory = tighter(*memory, limits.memory.value_or(*memory));
  }
  return limits;
}

#ifdef __APPLE__

std::string processor_name() {
  std::string name(256, '\0');
  size_t size = name.size();
  if (sysctlbyname("machdep.cpu.brand_string", name.data(), &size, nullptr, 0) != 0) return "CPU";
  return name.substr(0, name.find('\0'));
}

int usable_cores() {
  int cores = 0;
  size_t size = sizeof(cores);
  return sysctlbyname("hw.perflevel0.physicalcpu", &cores, &size, nullptr, 0) == 0 ? cores : logical_cores();
}

Memory usable_memory() {
  static const mach_port_t host = mach_host_self();
  vm_statistics64_data_t pages{};
  mach_msg_type_number_t count = HOST_VM_INFO64_COUNT;
  const kern_return_t status =
      host_statistics64(host, HOST_VM_INFO64, reinterpret_cast<host_info64_t>(&pages), &count);
  if (status != KERN_SUCCESS) fail("cannot read the amount of free memory: {}", mach_error_string(status));
  // Speculative pages are counted both as free and as external (file-backed).
  const int64_t available =
      int64_t{pages.free_count} - pages.speculative_count + pages.external_page_count + pages.purgeable_count;
  return {physical_bytes(), available * sysconf(_SC_PAGESIZE)};
}

int64_t peak_resident_bytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss;
}

void ask_for_huge_pages(void*, size_t) {}

#else

std::string processor_name() {
  return text_after("/proc/cpuinfo", "model name\t: ").value_or("CPU");  // Arm kernels give no name
}

int usable_cores() {
  int cores = logical_cores();
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) {
    // Two threads of one core share its multipliers, which one thread already fills.
    std::set<std::string> distinct;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (!CPU_ISSET(cpu, &allowed)) continue;
      const Path siblings = fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu);
      distinct.insert(text_after(siblings).value_or(std::to_string(cpu)));
    }
    cores = static_cast<int>(distinct.size());
  }
  return std::min(cores, cgroup_limits().cores.value_or(cores));
}

Memory usable_memory() {
  const auto available_kib = number_after("/proc/meminfo", "MemAvailable:");
  if (!available_kib) fail("/proc/meminfo: wanted a MemAvailable line, found none");
  const Memory machine{physical_bytes(), *available_kib * kKiB};
  return tighter(machine, cgroup_limits().memory.value_or(machine));
}

int64_t peak_resident_bytes() {
  // getrusage would include the peak of the program that this process ran before its exec.
  const auto peak_kib = number_after("/proc/self/status", "VmHWM:");
  if (peak_kib) return *peak_kib * kKiB;
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * kKiB;
}

void ask_for_huge_pages(void* start, size_t bytes) {
  constexpr size_t kHugePage = 2 * kMiB;
  if (std::align(kHugePage, kHugePage, start, bytes) != nullptr)
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
}

#endif

}  // namespace temper::cpu
