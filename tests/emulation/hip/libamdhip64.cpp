// Stands in for libamdhip64.so.7. Its device is $TEMPER_EMULATED_CHIP, unless $TEMPER_EMULATED_AMD_GPUS lists
// some from chips.h: "gfx1036,gfx1100" is a Ryzen's integrated GPU and then a Radeon, and "none" is no GPU.

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <list>
#include <mutex>
#include <sstream>

#include "base/error.h"
#include "base/files.h"
#include "base/integers.h"
#include "emulation/core/library_support.h"
#include "emulation/core/module.h"
#include "emulation/core/module_device.h"
#include "emulation/hip/chips.h"
#include "emulation/hip/properties.h"

namespace temper::emulator {
namespace {

struct LoadedModule {
  explicit LoadedModule(const void* image) : module(image), image(image) {}

  template <class T>
  const T* metadata(const char* name) const {
    return reinterpret_cast<const T*>(module.variable(name).data());
  }

  Module module;
  const void* image;  // HIP keeps the caller's bytes, not a copy
  const EntryPoint* function = nullptr;
};

struct Device : ModuleDevice {
  explicit Device(const AmdChip& chip) : ModuleDevice("HIP"), chip(chip) {}

  ~Device() {
    if (fault == kSuccess && !modules.empty())
      violation(fmt::format("{} HIP modules were never unloaded", modules.size()));
  }

  // An integrated GPU may be allowed more than the host has, and knows nothing of what the host is using.
  size_t reported_bytes() const { return chip.target == "gfx1036" ? 64 * kGiB * 1024 : memory.capacity(); }
  // A Strix Halo has been seen with 120 GiB free of 62.
  size_t reported_free_bytes() const {
    return reported_bytes() * (chip.target == "gfx1151" ? 2 : 1) - memory.used();
  }

  auto find_module(const void* handle) {
    return std::find_if(modules.begin(), modules.end(), [&](const auto& each) { return &each == handle; });
  }

  const AmdChip& chip;
  std::list<LoadedModule> modules;
};

std::mutex mutex;
std::deque<Device> devices;
pid_t started_in = 0;
thread_local int current = 0;

// How many consecutive devices are parts of one card.
int partitions() { return std::stoi(environment("TEMPER_EMULATED_PARTITIONS").value_or("1")); }

// The runtime starts itself in its first call.
void start() {
  started_in = getpid();
  if (environment("TEMPER_EMULATED_WSL") && environment("HSA_ENABLE_DXG_DETECTION") != "1")
    return;  // before ROCm 7.13
  const std::string chip = environment("TEMPER_EMULATED_CHIP").value_or("none");
  std::istringstream list(environment("TEMPER_EMULATED_AMD_GPUS").value_or(chip));
  for (std::string target; std::getline(list, target, ',') && target != "none";) {
    const AmdChip* found = find_amd_chip(target);
    if (found == nullptr) fail("there is no emulated AMD chip '{}'", target);
    devices.emplace_back(*found);
  }
}

template <class Action>
int with_device(int index, Action action) {
  const std::lock_guard lock(mutex);
  try {
    if (started_in == 0) start();
  } catch (const Error& error) {
    devices.clear();
    report(error.what());
  }
  if (started_in != getpid()) return refuse(kInvalidDevice, "HIP cannot be used after a fork");
  if (devices.empty()) return kNoDevice;
  return index >= 0 && index < static_cast<int>(devices.size()) ? action(devices[index]) : kInvalidDevice;
}

template <class Action>
int with_current(Action action) {
  return with_device(
      current, [&](Device& device) { return device.fault != kSuccess ? device.fault : action(device); });
}

Result check_launch(const EntryPoint& entry, const LaunchShape& shape) {
  const auto [x, y, z] = shape.grid;
  if (x == 0 || y == 0 || z == 0 || x > INT32_MAX || y > 65536 || z > 65536)
    return refuse(kInvalidValue, "{}: a grid of {} x {} x {} is beyond HIP's limits", entry.name, x, y, z);
  if (uint64_t{x} * shape.threads > UINT32_MAX)
    return refuse(kInvalidConfiguration, "{}: {} groups of {} threads overflow 32 bits", entry.name, x,
                  shape.threads);
  const unsigned max_threads = std::min<unsigned>(entry.max_threads, kMaxGroupThreads);
  if (shape.threads == 0 || shape.threads > max_threads)
    return refuse(kLaunchFailed, "{}: wanted 1 to {} threads, got {}", entry.name, max_threads,
                  shape.threads);
  if (shape.group_bytes > kAmdGroupBytes)
    return refuse(kInvalidValue, "{}: asks for {} bytes of group memory", entry.name, shape.group_bytes);
  return kSuccess;
}

}  // namespace

void require_context() {
  const int result = with_current([](Device&) { return kSuccess; });
  require(result == kSuccess, "HIP says: {}", describe_result(result));
}

void launch_library_kernel(void* stream, const std::function<void(const DeviceMemory&)>& work) {
  const int result = with_current([&](Device& device) { return device.launch_for_library(work, stream); });
  require(result == kSuccess, "HIP says: {}", describe_result(result));
}

extern "C" {

const char* hipGetErrorString(int result) {
  const char* text = describe_result(result);
  return text != nullptr ? text : "unknown error";
}

int hipRuntimeGetVersion(int* version) {
  const std::string release = environment("TEMPER_EMULATED_ROCM").value_or("7.0");
  const int minor = std::stoi(release.substr(release.find('.') + 1));
  return give(version, std::stoi(release) * 10'000'000 + minor * 100'000 + 51'831);
}

int hipGetDeviceCount(int* count) {
  if (count == nullptr) return kInvalidValue;
  *count = 0;
  return with_device(0, [&](Device&) { return give(count, static_cast<int>(devices.size())); });
}

int hipGetDevicePropertiesR0600(HipDeviceProperties* to, int index) {
  return with_device(index, [&](const Device& device) {
    if (to == nullptr) return kInvalidValue;
    std::memset(to, 0x55, sizeof(*to));  // so that a field read from the wrong place shows
    *fmt::format_to(to->name, "Emulated AMD GPU") = '\0';
    *fmt::format_to(to->gcnArchName, "{}{}", device.chip.target, device.chip.features) = '\0';
    to->totalGlobalMem = device.reported_bytes();
    to->sharedMemPerBlock = kAmdGroupBytes;
    to->warpSize = static_cast<int>(device.chip.wave);
    to->multiProcessorCount = 4;
    to->integrated = static_cast<int>(device.chip.integrated);
    to->pciDomainID = 0xffff;  // no real device's
    to->pciBusID = index / partitions();
    to->pciDeviceID = 0;
    return kSuccess;
  });
}

int hipDeviceGetPCIBusId(char* to, int length, int index) {
  return with_device(index, [&](const Device&) {
    if (to == nullptr || length <= 12) return kInvalidValue;
    *fmt::format_to(to, "ffff:{:02x}:00.{}", index / partitions(), index % partitions()) = '\0';
    return kSuccess;
  });
}

int hipSetDevice(int index) {
  return with_device(index, [&](Device&) { return give(&current, index); });
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define EMULATOR_HIP_CALL(cuda_name, name, parameters, call)          \
  int name parameters {                                               \
    return with_current([&](Device& device) { return device.call; }); \
  }
// NOLINTEND(bugprone-macro-parentheses)
EMULATOR_SHARED_CALLS(EMULATOR_HIP_CALL)

// Unlike CUDA, HIP does not promise to keep a graph until it has run.
int hipGraphExecDestroy(void* instance) {
  return with_current([&](Device& device) {
    device.expect_idle("a graph");
    return device.destroy_graph(instance, /*instance=*/true);
  });
}

int hipMemGetInfo(size_t* available, size_t* total) {
  return with_current([&](Device& device) {
    return std::max(give(available, device.reported_free_bytes()), give(total, device.reported_bytes()));
  });
}

int hipModuleLoadData(void** handle, const void* image) {
  return with_current([&](Device& device) {
    if (handle == nullptr || image == nullptr) return kInvalidValue;
    try {
      device.modules.emplace_back(image);
    } catch (const Error& error) {
      return refuse(kInvalidImage, "{}", error.what());
    }
    const char* target = device.modules.back().metadata<char>("code_target");
    if (target != nullptr && target == device.chip.target) return give(handle, &device.modules.back());
    device.modules.pop_back();
    return kNoBinaryForGpu;
  });
}

int hipModuleUnload(void* handle) {
  return with_current([&](Device& device) {
    const auto loaded = device.find_module(handle);
    if (loaded == device.modules.end()) {
      violation("hipModuleUnload: the module is not loaded on this device");
      return kNotFound;
    }
    if (std::memcmp(loaded->image, "\177ELF", 4) != 0) violation("a HIP module has outlived its image");
    device.expect_idle("a module");
    device.modules.erase(loaded);
    return kSuccess;
  });
}

// Our modules have one kernel each.
int hipModuleGetFunction(void** function, void* handle, const char* name) {
  return with_current([&](Device& device) {
    const auto loaded = device.find_module(handle);
    if (loaded == device.modules.end()) return kInvalidHandle;
    loaded->function = loaded->module.entry_point(name);
    return loaded->function != nullptr ? give(function, static_cast<void*>(&loaded->function)) : kNotFound;
  });
}

int hipModuleLaunchKernel(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                          unsigned block_y, unsigned block_z, unsigned dynamic_bytes, void* stream,
                          void** arguments, void** extra) {
  return with_current([&](Device& device) {
    const auto loaded = std::find_if(device.modules.begin(), device.modules.end(), [&](const auto& each) {
      return static_cast<const void*>(&each.function) == function;
    });
    if (loaded == device.modules.end()) return kInvalidHandle;
    if (block_y != 1 || block_z != 1 || extra != nullptr)
      return refuse(kInvalidValue, "blocks of several dimensions and packed arguments have no model");
    // The code object, not the device, says how wide its waves are.
    const LaunchShape shape{{grid_x, grid_y, grid_z},
                            block_x,
                            *loaded->metadata<unsigned>("wavefront_size"),
                            *loaded->metadata<unsigned>("group_segment_size") + dynamic_bytes};
    if (const Result result = check_launch(*loaded->function, shape)) return result;
    return device.launch(*loaded->function, shape, arguments, stream);
  });
}

}  // extern "C"

}  // namespace temper::emulator
