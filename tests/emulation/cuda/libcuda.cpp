// Stands in for libcuda.so.1, with one device. $TEMPER_EMULATED_SM chooses it: 90 (the default), 86, 75 or
// 121.

#include <algorithm>
#include <array>
#include <cstdio>
#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "backend/gpu/cuda/launch_config.h"
#include "base/error.h"
#include "base/files.h"
#include "emulation/core/library_support.h"
#include "emulation/core/module.h"
#include "emulation/core/module_device.h"

namespace temper::emulator {
namespace {

struct ChipModel {
  int capability;
  int max_group_bytes;  // for a kernel that opts in
  bool integrated = false;
};

constexpr std::array<ChipModel, 4> kChips{
    {{90, 227 * 1024}, {86, 99 * 1024}, {75, 64 * 1024}, {121, 99 * 1024, true}}};
constexpr int kDefaultGroupBytes = 48 * 1024;
constexpr int kMultiprocessors = 4;

struct Function {
  const EntryPoint* entry;
  unsigned max_group_bytes = kDefaultGroupBytes;
};

struct LoadedModule {
  explicit LoadedModule(const void* image) : module(image) {}

  Module module;
  std::map<std::string, Function> functions;
};

// The device's primary context.
struct Context : ModuleDevice {
  int references = 0;
  std::list<LoadedModule> modules;

  Context() : ModuleDevice("CUDA") {}

  ~Context() {
    if (references > 0) violation("the CUDA context was never released");
    if (fault == kSuccess && !modules.empty())
      violation(fmt::format("{} CUDA modules were never unloaded", modules.size()));
  }

  auto find_module(const void* handle) {
    return std::find_if(modules.begin(), modules.end(),
                        [&](const LoadedModule& each) { return &each == handle; });
  }

  Function* find_function(const void* handle) {
    for (LoadedModule& loaded : modules) {
      for (auto& [name, function] : loaded.functions) {
        if (&function == handle) return &function;
      }
    }
    return nullptr;
  }
};

std::mutex mutex;
const ChipModel* chip = nullptr;  // null before cuInit
std::unique_ptr<Context> primary;
thread_local const void* current = nullptr;

template <class Action>
int with_device(int device, Action action) {
  const std::lock_guard lock(mutex);
  if (chip == nullptr) return kNotInitialized;
  return device == 0 ? action() : kInvalidDevice;
}

template <class Action>
int with_context(Action action) {
  return with_device(0, [&] {
    if (!primary || current != primary.get()) return kInvalidContext;
    return primary->fault != kSuccess ? primary->fault : action(*primary);
  });
}

Result check_launch(const Function& function, const LaunchShape& shape) {
  const EntryPoint& entry = *function.entry;
  const auto [x, y, z] = shape.grid;
  if (x == 0 || y == 0 || z == 0 || x > 0x7fffffffU || y > 65535 || z > 65535)
    return refuse(kInvalidValue, "{}: a grid of {} x {} x {} is beyond CUDA's limits", entry.name, x, y, z);
  const unsigned max_threads = std::min<unsigned>(entry.max_threads, kMaxGroupThreads);
  if (shape.threads == 0 || shape.threads > max_threads)
    return refuse(kInvalidValue, "{}: wanted 1 to {} threads, got {}", entry.name, max_threads,
                  shape.threads);
  if (shape.group_bytes > function.max_group_bytes) {
    return refuse(kInvalidValue, "{}: may use {} bytes of group memory, but asks for {}", entry.name,
                  function.max_group_bytes, shape.group_bytes);
  }
  return kSuccess;
}

}  // namespace

void require_context() {
  const int result = with_context([](Context&) { return kSuccess; });
  require(result == kSuccess, "CUDA says: {}", describe_result(result));
}

void launch_library_kernel(void* stream, const std::function<void(const DeviceMemory&)>& work) {
  const int result = with_context([&](Context& context) { return context.launch_for_library(work, stream); });
  require(result == kSuccess, "CUDA says: {}", describe_result(result));
}

extern "C" {

int cuGetErrorString(int result, const char** text) {
  *text = describe_result(result);
  return *text != nullptr ? kSuccess : kInvalidValue;
}

int cuDriverGetVersion(int* version) { return give(version, 13000); }

int cuInit(unsigned flags) {
  const std::lock_guard lock(mutex);
  if (flags != 0) return kInvalidValue;
  if (chip != nullptr) return kSuccess;
  const std::string wanted = environment("TEMPER_EMULATED_SM").value_or("90");
  for (const ChipModel& model : kChips) {
    if (wanted == std::to_string(model.capability)) chip = &model;
  }
  return chip != nullptr
             ? kSuccess
             : refuse(kNoDevice, "TEMPER_EMULATED_SM: wanted 75, 86, 90 or 121, got '{}'", wanted);
}

int cuDeviceGetCount(int* count) {
  return with_device(0, [&] { return give(count, 1); });
}

int cuDeviceGet(int* device, int ordinal) {
  return with_device(ordinal, [&] { return give(device, 0); });
}

int cuDeviceGetName(char* name, int length, int device) {
  return with_device(device, [&] {
    if (name == nullptr || length <= 0) return kInvalidValue;
    std::snprintf(name, length, "Emulated NVIDIA sm_%d", chip->capability);
    return kSuccess;
  });
}

int cuDeviceGetUuid_v2(unsigned char* bytes, int device) {
  return with_device(device, [&] {
    for (int i = 0; i < 16; ++i) bytes[i] = 0x11 * i;
    return kSuccess;
  });
}

int cuDeviceTotalMem_v2(size_t* bytes, int device) {
  return with_device(device, [&] {
    try {
      return give(bytes, DeviceMemory().capacity());
    } catch (const Error& error) {
      return refuse(kInvalidValue, "{}", error.what());
    }
  });
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  return with_device(device, [&] {
    const std::map<int, int> attributes{{1, kMaxGroupThreads},    // MAX_THREADS_PER_BLOCK
                                        {8, kDefaultGroupBytes},  // MAX_SHARED_MEMORY_PER_BLOCK
                                        {10, 32},                 // WARP_SIZE
                                        {16, kMultiprocessors},   // MULTIPROCESSOR_COUNT
                                        {18, static_cast<int>(chip->integrated)},  // INTEGRATED
                                        {75, chip->capability / 10},               // COMPUTE_CAPABILITY_MAJOR
                                        {76, chip->capability % 10},               // COMPUTE_CAPABILITY_MINOR
                                        {97, chip->max_group_bytes}};  // MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    if (!attributes.contains(attribute))
      return refuse(kInvalidValue, "device attribute {} has no model", attribute);
    return give(value, attributes.at(attribute));
  });
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
  return with_device(device, [&] {
    if (context == nullptr) return kInvalidValue;
    if (!primary) primary = std::make_unique<Context>();
    ++primary->references;
    return give(context, primary.get());
  });
}

int cuDevicePrimaryCtxRelease_v2(int device) {
  return with_device(device, [&] {
    if (!primary) {
      violation("the CUDA context was released more often than it was retained");
      return kInvalidContext;
    }
    if (--primary->references == 0) {
      primary.reset();
      current = nullptr;
    }
    return kSuccess;
  });
}

int cuCtxSetCurrent(void* context) {
  return with_device(0, [&] {
    if (context != nullptr && context != primary.get()) return kInvalidContext;
    current = context;
    return kSuccess;
  });
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define EMULATOR_CUDA_CALL(name, hip_name, parameters, call)             \
  int name parameters {                                                  \
    return with_context([&](Context& context) { return context.call; }); \
  }
// NOLINTEND(bugprone-macro-parentheses)
EMULATOR_SHARED_CALLS(EMULATOR_CUDA_CALL)

int cuMemGetInfo_v2(size_t* available, size_t* total) {
  return with_context([&](Context& context) {
    const DeviceMemory& memory = context.memory;
    // On an integrated GPU, the host's page cache counts as used, and has taken nearly everything.
    const size_t unused = (memory.capacity() - memory.used()) / (chip->integrated ? 64 : 1);
    return std::max(give(available, unused), give(total, memory.capacity()));
  });
}

int cuModuleLoadData(void** handle, const void* image) {
  return with_context([&](Context& context) {
    if (handle == nullptr || image == nullptr) return kInvalidValue;
    try {
      context.modules.emplace_back(image);
    } catch (const Error& error) {
      return refuse(kInvalidImage, "{}", error.what());
    }
    // A cubin runs on later chips of the same major version.
    const auto* built_for =
        reinterpret_cast<const int*>(context.modules.back().module.variable("cubin_architecture").data());
    if (built_for == nullptr || *built_for / 10 != chip->capability / 10 || *built_for > chip->capability) {
      context.modules.pop_back();
      return kNoBinaryForGpu;
    }
    return give(handle, &context.modules.back());
  });
}

int cuModuleUnload(void* handle) {
  return with_context([&](Context& context) {
    const auto loaded = context.find_module(handle);
    if (loaded == context.modules.end()) {
      violation("cuModuleUnload: the module is not loaded");
      return kInvalidHandle;
    }
    context.expect_idle("a module");
    context.modules.erase(loaded);
    return kSuccess;
  });
}

int cuModuleGetFunction(void** function, void* handle, const char* name) {
  return with_context([&](Context& context) {
    const auto loaded = context.find_module(handle);
    if (loaded == context.modules.end()) return kInvalidHandle;
    const EntryPoint* entry = loaded->module.entry_point(name);
    if (entry == nullptr) return kNotFound;
    return give(function, &loaded->functions.try_emplace(name, Function{entry}).first->second);
  });
}

int cuModuleGetGlobal_v2(void** address, size_t* bytes, void* handle, const char* name) {
  return with_context([&](Context& context) {
    const auto loaded = context.find_module(handle);
    if (loaded == context.modules.end()) return kInvalidHandle;
    const std::span<std::byte> variable = loaded->module.variable(name);
    if (variable.empty()) return kNotFound;
    context.add_variable(variable.data(), variable.size());
    return std::min(give(address, variable.data()), give(bytes, variable.size()));  // either may be null
  });
}

int cuFuncSetAttribute(void* handle, int attribute, int value) {
  constexpr int kMaxDynamicSharedSizeBytes = 8;
  return with_context([&](Context& context) {
    Function* function = context.find_function(handle);
    if (function == nullptr) return kInvalidHandle;
    if (attribute != kMaxDynamicSharedSizeBytes)
      return refuse(kInvalidValue, "function attribute {} has no model", attribute);
    if (value < 0 || value > chip->max_group_bytes) {
      return refuse(kInvalidValue, "{}: asks for {} bytes of group memory, but the chip has {}",
                    function->entry->name, value, chip->max_group_bytes);
    }
    function->max_group_bytes = value;
    return kSuccess;
  });
}

int cuLaunchKernel(void* handle, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned group_bytes, void* stream, void** arguments,
                   void** extra) {
  return with_context([&](Context& context) {
    const Function* function = context.find_function(handle);
    if (function == nullptr) return kInvalidHandle;
    if (block_y != 1 || block_z != 1 || extra != nullptr)
      return refuse(kInvalidValue, "blocks of several dimensions and packed arguments have no model");
    const LaunchShape shape{{grid_x, grid_y, grid_z}, block_x, 32, group_bytes};
    if (const Result result = check_launch(*function, shape)) return result;
    return context.launch(*function->entry, shape, arguments, stream);
  });
}

// Kernels run one at a time, which is one of the orders that an early start allows.
int cuLaunchKernelEx(const gpu::cuda::LaunchConfig* config, void* handle, void** arguments, void** extra) {
  if (config->attribute_count != 1 || config->attributes->id != gpu::cuda::kProgrammaticStreamSerialization)
    return refuse(kInvalidValue, "of the launch attributes, only programmatic serialization has a model");
  const auto [x, y, z] = config->grid;
  return cuLaunchKernel(handle, x, y, z, config->block[0], config->block[1], config->block[2],
                        config->group_bytes, config->stream, arguments, extra);
}

int cuGraphExecDestroy(void* instance) {
  return with_context([&](Context& context) { return context.destroy_graph(instance, /*instance=*/true); });
}

}  // extern "C"

}  // namespace temper::emulator
