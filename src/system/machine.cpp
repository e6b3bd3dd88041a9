#include "system/machine.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <memory>

#include "base/error.h"
#include "base/integers.h"
#include "system/system_files.h"

#ifdef __APPLE__
#include <mach/mach.h>
#include <sys/sysctl.h>
#else
#include <sys/mman.h>
#endif

namespace temper::cpu {
namespace {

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

}  // namespace

std::optional<Memory> cgroup_memory(const Path& root) {
  std::optional<Memory> tightest;
  for (const Path& folder : cgroup_folders(root, "memory")) {
    if (const auto memory = memory_limit(folder)) tightest = tighter(*memory, tightest.value_or(*memory));
  }
  return tightest;
}

Memory usable_memory() {
  const Memory machine = machine_memory();
  return tighter(machine, cgroup_memory().value_or(machine));
}

#ifdef __APPLE__

std::string processor_name() {
  std::string name(256, '\0');
  size_t size = name.size();
  if (sysctlbyname("machdep.cpu.brand_string", name.data(), &size, nullptr, 0) != 0) return "CPU";
  return name.substr(0, name.find('\0'));
}

Memory machine_memory() {
  static const mach_port_t host = mach_host_self();
  vm_statistics64_data_t pages{};
  mach_msg_type_number_t count = HOST_VM_INFO64_COUNT;
  const kern_return_t status =
      host_statistics64(host, HOST_VM_INFO64, reinterpret_cast<host_info64_t>(&pages), &count);
  if (status != KERN_SUCCESS) fail("cannot read the amount of free memory: {}", mach_error_string(status));
  // Speculative pages are counted both as free and as external (file-backed).
  const int64_t available =
      int64_t{pages.free_count} - pages.speculative_count + pages.external_page_count + pages.purgeable_count;
  const int64_t page = sysconf(_SC_PAGESIZE);
  return {sysconf(_SC_PHYS_PAGES) * page, available * page};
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

Memory machine_memory() {
  const auto bytes_of = [](const char* key) {
    const auto kib = number_after("/proc/meminfo", key);
    if (!kib) fail("/proc/meminfo: wanted a line that starts with {}, found none", key);
    return *kib * kKiB;
  };
  return {bytes_of("MemTotal:"), bytes_of("MemAvailable:")};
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
