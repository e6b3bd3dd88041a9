#include <algorithm>
#include <array>
#include <cstddef>

#include "backend/gpu/hip/hip.h"
#include "backend/gpu/hip/system.h"
#include "backend/gpu/module/module_driver.h"
#include "base/error.h"
#include "base/log.h"
#include "system/machine.h"

namespace temper::gpu::hip {
namespace {

constexpr int kNoDevice = 100;  // in hipError_t

// hipDeviceProp_tR0600, of ROCm 6 and later. The runtime also exports an older layout, under the name
// without a revision.
struct Properties {
  char name[256];
  char before_memory[32];
  size_t memory;
  size_t group_memory;
  int registers;
  int wave;
  char before_compute_units[76];
  int compute_units;  // on RDNA, pairs of them, each of which runs whole groups
  int has_time_limit;
  int integrated;
  char before_pci[184];
  int pci_bus, pci_device, pci_domain;
  char before_target[564];
  char target_id[256];
  char rest[56];
};
static_assert(sizeof(Properties) == 1472 && offsetof(Properties, target_id) == 1160);

// The part of the runtime's API that we use beside ModuleApi.
struct Api {
  SharedLibrary library = find_installation().runtime;
  const char* (*error_string)(int) = library["hipGetErrorString"];
  int (*device_count)(int*) = library["hipGetDeviceCount"];
  int (*properties)(Properties*, int) = library["hipGetDevicePropertiesR0600"];
  int (*pci_bus_id)(char*, int, int) = library["hipDeviceGetPCIBusId"];
  int (*set_device)(int) = library["hipSetDevice"];

  StatusCheck check{"ROCm", error_string};
};

ModuleApi module_api(const Api& api, int index) {
  api.check(api.set_device(index), "open the device");
  return {.find = [library = api.library](const char*, const char* name) { return library[name]; },
          .check = api.check,
          .make_current = [set = api.set_device, index] { set(index); }};
}

int count_devices(const Api& api) {
  int count = 0;
  const int status = api.device_count(&count);
  if (status == kNoDevice || (status == 0 && count == 0)) throw Error(why_no_device());
  api.check(status, "start (does `rocminfo` work?)");
  return count;
}

Properties properties_of(const Api& api, int index) {
  return api.check.result_of(fmt::format("find device {}", index), api.properties, index);
}

std::string text_of(const char (&field)[256]) { return {field, strnlen(field, sizeof(field))}; }

// ROCm 6.0 does not mark these chips, which exist only inside processors.
bool is_integrated(const Properties& properties) {
  constexpr std::array kInProcessors{"gfx902",  "gfx909",  "gfx90c",  "gfx1013", "gfx1033",
                                     "gfx1035", "gfx1036", "gfx1103", "gfx115"};
  return properties.integrated != 0 ||
         std::any_of(kInProcessors.begin(), kInProcessors.end(),
                     [&](const char* chip) { return text_of(properties.target_id).starts_with(chip); });
}

// As Linux knows the card, whichever partition of it this is.
std::string pci_address_of(const Properties& properties) {
  return fmt::format("{:04x}:{:02x}:{:02x}.0", properties.pci_domain, properties.pci_bus,
                     properties.pci_device);
}

// Some kernels give a Strix Halo 15.5 GiB of the host's memory, whatever was set aside. An MI300A's
// partitions are rightly smaller than the whole.
bool misses_dedicated_memory(const Properties& properties, const Path& root = "/") {
  return is_integrated(properties) && !text_of(properties.target_id).starts_with("gfx94") &&
         2 * static_cast<int64_t>(properties.memory) < dedicated_bytes(pci_address_of(properties), root);
}

// An integrated GPU allocates either from what the firmware set aside or, if the kernel allows it more than
// that, from the host's memory.
bool takes_host_memory(const Properties& properties, const Path& root = "/") {
  return misses_dedicated_memory(properties, root) ||
         (is_integrated(properties) &&
          static_cast<int64_t>(properties.memory) > dedicated_bytes(pci_address_of(properties), root));
}

// llama.cpp gained nothing from ROCm 6's graphs. Those of 7.2 are reported to read stale memory and corrupt
// results now and then, which no self-check would find (ROCm/clr#279, ROCm/hip#3902).
bool has_sound_graphs(const Installation& rocm) {
  return rocm.major >= 7 && (rocm.major != 7 || rocm.minor != 2);
}

FoundDevice describe_device(const Properties& properties, int index) {
  FoundDevice device{.chip = chip_of(text_of(properties.target_id), properties.wave)};
  if (properties.wave != 32 && properties.wave != 64)
    fail("{} has waves of {} lanes, and only 32 and 64 are supported", device.chip.target, properties.wave);
  device.chip.group_memory = static_cast<int64_t>(properties.group_memory);
  device.chip.compute_units = properties.compute_units;
  device.compiler = open_compiler(device.chip);
  device.has_graphs = has_sound_graphs(find_installation());

  // The name is empty where libdrm's list of products is missing.
  const std::string name = text_of(properties.name);
  auto memory = static_cast<int64_t>(properties.memory);
  device.takes_host_memory = takes_host_memory(properties);
  if (device.takes_host_memory) memory = std::min(memory, cpu::machine_memory().total);
  device.info = {fmt::format("rocm:{}", index),
                 fmt::format("{} ({})", name.empty() ? "AMD GPU" : name, device.chip.target), memory,
                 is_integrated(properties)};
  return device;
}

class HipDriver final : public ModuleDriver {
 public:
  HipDriver(const Api& api, const Properties& properties, int index)
      : ModuleDriver(module_api(api, index), describe_device(properties, index)) {}

  Prelude prelude() const override { return hip::prelude(); }

  // The hardware counts a grid in threads, with 32 bits, and HIP allows 16 bits of groups along y and z.
  void launch(void* kernel, const Launch& launch) override {
    const Grid& grid = launch.grid;
    const int64_t most_x = UINT32_MAX / launch.threads;
    if (grid.x > most_x || grid.y > UINT16_MAX || grid.z > UINT16_MAX) {
      fail("{} runs at most {} x {} x {} groups of {} threads, not {} x {} x {}: use a smaller micro-batch",
           info().id, most_x, UINT16_MAX, UINT16_MAX, launch.threads, grid.x, grid.y, grid.z);
    }
    ModuleDriver::launch(kernel, launch);
  }
};

}  // namespace

Survey survey() {
  return survey_devices(
      has_amd_gpu(), [] { return count_devices(Api{}); },
      [](int index) { return describe_device(properties_of(Api{}, index), index).info; });
}

// An MI300's partitions differ only in the address's function, which the properties lack.
std::string identity(int index) {
  const Api api;
  std::array<char, 32> address{};
  api.check(api.pci_bus_id(address.data(), address.size() - 1, index), "identify the device");
  return address.data();
}

Sensor open_sensor(int index, const Path& root) {
  const Properties properties = properties_of(Api{}, index);
  return [address = pci_address_of(properties), on_host = takes_host_memory(properties, root), root] {
    return read_sensors(address, on_host, root);
  };
}

std::unique_ptr<Driver> open(int index) {
  const Api api;
  const int count = count_devices(api);
  if (index < 0 || index >= count) fail("there is no rocm:{}: ROCm has rocm:0 to rocm:{}", index, count - 1);
  const Properties properties = properties_of(api, index);
  auto driver = std::make_unique<HipDriver>(api, properties, index);
  if (misses_dedicated_memory(properties)) {
    warn(
        "ROCm gives this GPU {} of the host's memory, and not the {} that the firmware has set aside for it: "
        "update Linux to 6.16.9 or later",
        format_bytes(driver->info().memory_bytes), format_bytes(dedicated_bytes(pci_address_of(properties))));
  }
  if (const auto version = environment("HSA_OVERRIDE_GFX_VERSION")) {
    warn(
        "HSA_OVERRIDE_GFX_VERSION={} makes ROCm call this GPU {}, and another chip's code may give wrong "
        "numbers; Temper compiles for the real chip, so unset it",
        *version, driver->chip().target);
  }
  return driver;
}

}  // namespace temper::gpu::hip
