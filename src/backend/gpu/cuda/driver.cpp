#include <array>

#include "backend/gpu/cuda/cuda.h"
#include "backend/gpu/cuda/launch_config.h"
#include "backend/gpu/driver.h"
#include "backend/gpu/module/module_driver.h"
#include "base/error.h"
#include "base/files.h"
#include "system/shared_library.h"

namespace temper::gpu::cuda {
namespace {

// Values of CUresult, CUdevice_attribute and CUfunction_attribute.
constexpr int kNoDevice = 100;
constexpr int kMultiprocessorCount = 16;
constexpr int kIntegrated = 18;
constexpr int kCapabilityMajor = 75;
constexpr int kCapabilityMinor = 76;
constexpr int kMaxSharedMemoryOptIn = 97;
constexpr int kMaxDynamicSharedBytes = 8;

// The first version whose graphs keep programmatic dependent launches.
constexpr int kRecordsEarlyStarts = 12030;

constexpr const char* kDriverForWsl =
    "install its driver in Windows and none inside WSL (/dev/dxg), which gets the right one in "
    "/usr/lib/wsl/lib; a container needs `--gpus all`";

// The part of the driver API that we use beside ModuleApi.
struct DriverApi {
  SharedLibrary library;
  int (*error_string)(int, const char**) = library["cuGetErrorString"];
  int (*init)(unsigned) = library["cuInit"];
  int (*driver_version)(int*) = library["cuDriverGetVersion"];
  int (*device_count)(int*) = library["cuDeviceGetCount"];
  int (*device)(int*, int) = library["cuDeviceGet"];
  int (*device_name)(char*, int, int) = library["cuDeviceGetName"];
  int (*device_memory)(size_t*, int) = library["cuDeviceTotalMem_v2"];
  int (*device_attribute)(int*, int, int) = library["cuDeviceGetAttribute"];
  int (*retain_context)(void**, int) = library["cuDevicePrimaryCtxRetain"];
  int (*release_context)(int) = library["cuDevicePrimaryCtxRelease_v2"];
  int (*set_context)(void*) = library["cuCtxSetCurrent"];
  int (*module_global)(void**, size_t*, void*, const char*) = library["cuModuleGetGlobal_v2"];
  int (*set_function_attribute)(void*, int, int) = library["cuFuncSetAttribute"];

  StatusCheck check{"CUDA", [describe = error_string](int status) {
                      const char* text = nullptr;
                      describe(status, &text);
                      return text;
                    }};
};

DriverApi open_api() {
  const auto library = SharedLibrary::open("libcuda.so.1");
  if (!library) {
    fail("no NVIDIA driver (libcuda.so.1): if this machine has an NVIDIA GPU, {}",
         is_wsl() ? kDriverForWsl : "install its driver");
  }
  DriverApi api{*library};
  const int status = api.init(0);
  if (status == kNoDevice) {
    fail("the NVIDIA driver sees no GPU: check `nvidia-smi` and CUDA_VISIBLE_DEVICES{}",
         is_wsl() ? fmt::format("; {}", kDriverForWsl) : "");
  }
  api.check(status, "start (does `nvidia-smi` work?)");
  return api;
}

int handle_of(const DriverApi& api, int index) {
  return api.check.result_of(fmt::format("find device {}", index), api.device, index);
}

int version_of(const DriverApi& api) { return api.check.result_of("give its version", api.driver_version); }

FoundDevice find_device(const DriverApi& api, int index) {
  FoundDevice device;
  const int handle = handle_of(api, index);
  const auto attribute = [&](int which) {
    return api.check.result_of("describe the device", api.device_attribute, which, handle);
  };
  std::array<char, 256> name{};
  api.check(api.device_name(name.data(), name.size() - 1, handle), "name the device");
  const size_t memory = api.check.result_of("measure the device's memory", api.device_memory, handle);

  const int capability = 10 * attribute(kCapabilityMajor) + attribute(kCapabilityMinor);
  device.info = {fmt::format("cuda:{}", index), name.data(), static_cast<int64_t>(memory),
                 attribute(kIntegrated) != 0};
  device.takes_host_memory = device.info.integrated;
  // On a DGX Spark or a Jetson, CUDA counts the page cache as used, though the system gives it up when asked.
  device.reports_free_memory = !device.info.integrated;
  device.has_graphs = device.keeps_running_graphs = true;
  device.chip = {.target = fmt::format("sm_{}", capability),
                 .family = Family::kNvidia,
                 .wave = 32,
                 .group_memory = attribute(kMaxSharedMemoryOptIn),
                 .compute_units = attribute(kMultiprocessorCount),
                 .matrix_unit = capability >= 80,  // earlier tensor cores lack bf16
                 .warpgroups = capability == 90,
                 .fp8_tiles = capability >= 89};
  device.compiler = open_compiler(capability, version_of(api) / 1000);
  return device;
}

// The driver holds the device's primary context, which NVIDIA's libraries share.
ModuleApi module_api(const DriverApi& api, int index) {
  const int handle = handle_of(api, index);
  const std::shared_ptr<void> context(api.check.result_of("open the device", api.retain_context, handle),
                                      [release = api.release_context, handle](void*) { release(handle); });
  return {.find = [library = api.library](const char* name, const char*) { return library[name]; },
          .check = api.check,
          .make_current = [set = api.set_context, context] { set(context.get()); }};
}

class CudaDriver final : public ModuleDriver {
 public:
  CudaDriver(const DriverApi& api, FoundDevice device, int index)
      : ModuleDriver(module_api(api, index), std::move(device)), api_(api) {}

  Prelude prelude() const override { return cuda::prelude(); }

 private:
  void ready(Kernel& kernel) override {
    void* module = kernel.module.get();
    void* address = nullptr;
    api_.check(api_.module_global(&address, nullptr, module, "group_bytes"), "find a kernel's group memory");
    read({address, 0}, &kernel.group_bytes, sizeof(kernel.group_bytes));
    api_.check(api_.set_function_attribute(kernel.function, kMaxDynamicSharedBytes,
                                           static_cast<int>(kernel.group_bytes)),
               "give a kernel its group memory");
    kernel.starts_early = version_of(api_) >= kRecordsEarlyStarts &&
                          api_.module_global(&address, nullptr, module, "starts_early") == 0;
  }

  int start(const Kernel& kernel, const Launch& launch, void** arguments) override {
    if (!kernel.starts_early) return ModuleDriver::start(kernel, launch, arguments);
    const LaunchAttribute early{kProgrammaticStreamSerialization, {1}};
    const LaunchConfig config{{static_cast<unsigned>(launch.grid.x), static_cast<unsigned>(launch.grid.y),
                               static_cast<unsigned>(launch.grid.z)},
                              {static_cast<unsigned>(launch.threads), 1, 1},
                              kernel.group_bytes,
                              stream(),
                              &early,
                              1};
    return launch_with_(&config, kernel.function, arguments, nullptr);
  }

  DriverApi api_;
  // Not in DriverApi, since CUDA 11 lacks it and must get as far as being refused for its version.
  int (*launch_with_)(const LaunchConfig*, void*, void**, void**) = api_.library["cuLaunchKernelEx"];
};

}  // namespace

Survey survey() {
  const auto count = [] {
    const DriverApi api = open_api();
    return api.check.result_of("count devices", api.device_count);
  };
  return survey_devices(path_exists("/dev/nvidiactl"), count,
                        [](int index) { return find_device(open_api(), index).info; });
}

std::string identity(int index) {
  const DriverApi api = open_api();
  int (*device_uuid)(unsigned char*, int) = api.library["cuDeviceGetUuid_v2"];
  std::array<unsigned char, 16> bytes{};
  api.check(device_uuid(bytes.data(), handle_of(api, index)), "identify the device");
  std::string text;
  for (size_t i = 0; i < bytes.size(); ++i)
    text += fmt::format("{}{:02x}", i == 4 || i == 6 || i == 8 || i == 10 ? "-" : "", bytes.at(i));
  return text;
}

std::unique_ptr<Driver> open(int index) {
  const DriverApi api = open_api();
  return std::make_unique<CudaDriver>(api, find_device(api, index), index);
}

}  // namespace temper::gpu::cuda
