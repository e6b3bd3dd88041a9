#include <array>
#include <filesystem>

#include "backend/gpu/cuda/cuda.h"
#include "backend/gpu/shared_library.h"
#include "base/error.h"
#include "base/log.h"

namespace temper::gpu::cuda {
namespace {

// Values of CUresult, CUdevice_attribute and CUfunction_attribute.
constexpr int kOutOfMemory = 2;
constexpr int kNoDevice = 100;
constexpr int kMultiprocessorCount = 16;
constexpr int kIntegrated = 18;
constexpr int kCapabilityMajor = 75;
constexpr int kCapabilityMinor = 76;
constexpr int kMaxSharedMemoryOptIn = 97;
constexpr int kMaxDynamicSharedBytes = 8;

// The part of the driver API that we use. A device pointer is a 64-bit integer there, passed as a pointer is.
struct Api {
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
  int (*synchronize)() = library["cuCtxSynchronize"];
  int (*memory_info)(size_t*, size_t*) = library["cuMemGetInfo_v2"];
  int (*allocate)(void**, size_t) = library["cuMemAlloc_v2"];
  int (*free)(void*) = library["cuMemFree_v2"];
  int (*fill)(void*, unsigned char, size_t) = library["cuMemsetD8_v2"];
  int (*copy_to_device)(void*, const void*, size_t) = library["cuMemcpyHtoD_v2"];
  int (*copy_to_host)(void*, void*, size_t) = library["cuMemcpyDtoH_v2"];
  int (*load_module)(void**, const void*) = library["cuModuleLoadData"];
  int (*unload_module)(void*) = library["cuModuleUnload"];
  int (*module_function)(void**, void*, const char*) = library["cuModuleGetFunction"];
  int (*module_global)(void**, size_t*, void*, const char*) = library["cuModuleGetGlobal_v2"];
  int (*set_function_attribute)(void*, int, int) = library["cuFuncSetAttribute"];
  int (*launch)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**,
                void**) = library["cuLaunchKernel"];

  void check(int status, std::string_view action) const {
    if (status == 0) return;
    const char* text = nullptr;
    error_string(status, &text);
    fail("CUDA cannot {}: {} (error {})", action, text != nullptr ? text : "unknown error", status);
  }
};

Api open_api() {
  const auto library = SharedLibrary::open("libcuda.so.1");
  if (!library)
    fail("no NVIDIA driver (libcuda.so.1): if this machine has an NVIDIA GPU, install its driver");
  Api api{*library};
  const int status = api.init(0);
  if (status == kNoDevice) fail("the NVIDIA driver sees no GPU: check `nvidia-smi` and CUDA_VISIBLE_DEVICES");
  api.check(status, "start (does `nvidia-smi` work?)");
  return api;
}

struct Device {
  int handle = 0;
  DeviceInfo info;
  Chip chip;
  std::unique_ptr<Compiler> compiler;
};

Device find_device(const Api& api, int index) {
  Device device;
  api.check(api.device(&device.handle, index), fmt::format("find device {}", index));
  const auto attribute = [&](int which) {
    int value = 0;
    api.check(api.device_attribute(&value, which, device.handle), "describe the device");
    return value;
  };
  std::array<char, 256> name{};
  size_t memory = 0;
  int version = 0;
  api.check(api.device_name(name.data(), name.size() - 1, device.handle), "name the device");
  api.check(api.device_memory(&memory, device.handle), "measure the device's memory");
  api.check(api.driver_version(&version), "give its version");

  const int capability = 10 * attribute(kCapabilityMajor) + attribute(kCapabilityMinor);
  device.info = {fmt::format("cuda:{}", index), name.data(), static_cast<int64_t>(memory),
                 attribute(kIntegrated) != 0};
  device.chip = {.target = fmt::format("sm_{}", capability),
                 .family = Family::kNvidia,
                 .wave = 32,
                 .group_memory = attribute(kMaxSharedMemoryOptIn),
                 .compute_units = attribute(kMultiprocessorCount),
                 .matrix_unit = capability >= 80};  // earlier tensor cores lack bf16
  device.compiler = open_compiler(capability, version / 1000);
  return device;
}

void* address_of(BufferView view) { return static_cast<char*>(view.buffer) + view.offset; }

// Everything goes through the default stream, which keeps copies and kernels in order.
class CudaDriver final : public Driver {
 public:
  explicit CudaDriver(int index) : api_(open_api()), device_(find_device(api_, index)) {
    api_.check(api_.retain_context(&context_, device_.handle), "open the device");
  }

  ~CudaDriver() override { api_.release_context(device_.handle); }

  const DeviceInfo& info() const override { return device_.info; }
  const Chip& chip() const override { return device_.chip; }
  Prelude prelude() const override { return cuda::prelude(); }
  std::string compiler() const override { return device_.compiler->name(); }

  int64_t available_bytes() const override {
    size_t available = 0;
    size_t total = 0;
    api_.check(current().memory_info(&available, &total), "measure free memory");
    return static_cast<int64_t>(available);
  }

  std::shared_ptr<void> allocate(int64_t bytes) override {
    void* address = nullptr;
    const int status = current().allocate(&address, bytes);
    if (status == kOutOfMemory) {
      fail("{} is out of memory: wanted {} more, {} is free", info().id, format_bytes(bytes),
           format_bytes(available_bytes()));
    }
    api_.check(status, "allocate memory");
    std::shared_ptr<void> buffer(address, [this](void* released) { settled().free(released); });
    api_.check(api_.fill(address, 0, bytes), "clear memory");
    return buffer;
  }

  void write(BufferView to, const void* from, int64_t bytes) override {
    api_.check(current().copy_to_device(address_of(to), from, bytes), "copy to the device");
  }

  void read(BufferView from, void* to, int64_t bytes) override {
    api_.check(current().copy_to_host(to, address_of(from), bytes), "copy from the device");
  }

  std::vector<BuiltKernel> build(std::span<const KernelText> texts) override {
    std::vector<BuiltKernel> built;
    for (const Compiled& compiled : compile_all(*device_.compiler, texts)) {
      try {
        if (compiled.binary.empty()) throw Error(compiled.diagnostics);
        built.push_back({load(compiled.binary, texts[built.size()].entry), ""});
      } catch (const Error& error) {
        built.push_back({nullptr, error.what()});
      }
    }
    return built;
  }

  void launch(void* handle, const Launch& launch) override {
    const auto& kernel = *static_cast<const Kernel*>(handle);
    std::vector<void*> addresses(launch.buffers.size());
    std::vector<void*> arguments{const_cast<std::byte*>(launch.params.data())};
    for (size_t i = 0; i < addresses.size(); ++i) {
      addresses[i] = address_of(launch.buffers[i]);
      arguments.push_back(static_cast<void*>(&addresses[i]));
    }
    api_.check(current().launch(kernel.function, launch.grid.x, launch.grid.y, launch.grid.z, launch.threads,
                                1, 1, kernel.group_bytes, nullptr, arguments.data(), nullptr),
               "launch a kernel");
  }

  void wait() override { api_.check(current().synchronize(), "finish its work"); }

 private:
  struct Kernel {
    std::shared_ptr<void> module;
    void* function = nullptr;
    unsigned group_bytes = 0;
  };

  // The context belongs to the calling thread, which another device may have used since. A failure here shows
  // in the call that follows.
  const Api& current() const {
    api_.set_context(context_);
    return api_;
  }

  const Api& settled() const {
    current().synchronize();
    return api_;
  }

  std::shared_ptr<Kernel> load(const std::string& binary, const std::string& entry) {
    void* module = nullptr;
    api_.check(current().load_module(&module, binary.data()), "load a kernel");
    auto kernel = std::make_shared<Kernel>();
    kernel->module = {module, [this](void* released) { settled().unload_module(released); }};
    void* size_address = nullptr;
    api_.check(api_.module_function(&kernel->function, module, entry.c_str()), "find a kernel");
    api_.check(api_.module_global(&size_address, nullptr, module, "group_bytes"),
               "find a kernel's group memory");
    read({size_address, 0}, &kernel->group_bytes, sizeof(kernel->group_bytes));
    api_.check(api_.set_function_attribute(kernel->function, kMaxDynamicSharedBytes,
                                           static_cast<int>(kernel->group_bytes)),
               "give a kernel its group memory");
    return kernel;
  }

  Api api_;
  Device device_;
  void* context_ = nullptr;
};

}  // namespace

Survey survey() {
  std::error_code ignored;
  Survey found{.hardware_seen = std::filesystem::exists("/dev/nvidiactl", ignored)};
  try {
    const Api api = open_api();
    int count = 0;
    api.check(api.device_count(&count), "count devices");
    for (int index = 0; index < count; ++index) {
      found.hardware_seen = true;
      try {
        found.devices.push_back(find_device(api, index).info);
      } catch (const Error& error) {
        found.problem = fmt::format("device {}: {}", index, error.what());
      }
    }
  } catch (const Error& error) {
    found.problem = error.what();
  }
  return found;
}

std::unique_ptr<Driver> open(int index) { return std::make_unique<CudaDriver>(index); }

}  // namespace temper::gpu::cuda
