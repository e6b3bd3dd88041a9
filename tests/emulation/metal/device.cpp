// MTLDevice, MTLBuffer and MTLComputePipelineState.

#include <dlfcn.h>

#include <algorithm>
#include <cstring>

#include "base/files.h"
#include "emulation/metal/objects.h"

namespace temper::emulator::objc {
namespace {

struct Device : Object {
  std::string model;
  UInteger apple_family = 0;  // 7 for M1; 0 for another maker's GPU
  UInteger working_set = DeviceMemory().capacity();
  std::shared_ptr<UInteger> allocated = std::make_shared<UInteger>(0);

  String* name() { return autoreleased(new String(model)); }
  bool supports_family(UInteger family) {
    constexpr UInteger kMetal3 = 5001;
    return family == kMetal3 ? apple_family >= 7 : family > 1000 && family <= 1000 + apple_family;
  }
  UInteger working_set_size() { return working_set; }
  UInteger allocated_size() { return *allocated; }
  UInteger max_buffer_length() { return number_from("TEMPER_EMULATED_MAX_BUFFER", working_set); }

  // Like Metal, it goes beyond the recommended working set.
  Buffer* new_buffer(UInteger length, UInteger options) {
    require(options == 0, "only shared, cached and tracked buffers have a model, and not options {}",
            options);
    require(length > 0 && length <= max_buffer_length(),
            "a buffer of {} bytes is asked for, and the limit is {}", length, max_buffer_length());
    return new Buffer(length, allocated);
  }

  ResidencySet* new_residency_set(ResidencyDescriptor* /*descriptor*/, NSError** error) {
    require(apple_family >= 7, "{} has no residency sets", model);
    if (statistics().residency_sets.size() < number_from("TEMPER_EMULATED_MAX_RESIDENCY_SETS", UINT64_MAX))
      return new ResidencySet;
    *error = autoreleased(new NSError(1, "too many residency sets"));
    return nullptr;
  }

  Object* compile(String* source, ShaderOptions* options, NSError** error) {
    return new_library(*source, *options, apple_family >= 7, error);
  }
};

Pipeline* new_pipeline(Function* function, NSError** error) {
  const unsigned bytes = function->program->signature.group_bytes;
  if (bytes > kMaxGroupMemory) {
    *error = autoreleased(new NSError(
        3, fmt::format("threadgroup memory of {} bytes exceeds the maximum of {}", bytes, kMaxGroupMemory)));
    return nullptr;
  }
  auto* pipeline = new Pipeline;
  pipeline->program = function->program;
  return pipeline;
}

[[maybe_unused]] const bool kDefinesDevice =
    define({"MTLDevice",
            typeid(Device),
            {{"name", &Device::name},
             {"supportsFamily:", &Device::supports_family},
             {"recommendedMaxWorkingSetSize", &Device::working_set_size},
             {"currentAllocatedSize", &Device::allocated_size},
             {"maxBufferLength", &Device::max_buffer_length},
             {"maxThreadgroupMemoryLength", +[] { return kMaxGroupMemory; }},
             {"setShouldMaximizeConcurrentCompilation:", +[](bool /*on*/) {}},
             {"newCommandQueue", new_command_queue},
             {"newBufferWithLength:options:", &Device::new_buffer},
             {"newResidencySetWithDescriptor:error:", &Device::new_residency_set},
             {"newLibraryWithSource:options:error:", &Device::compile},
             {"newComputePipelineStateWithFunction:error:", new_pipeline}}}) &&
    define({"MTLBuffer", typeid(Buffer), {{"contents", &Buffer::contents}}}) &&
    define({"MTLComputePipelineState",
            typeid(Pipeline),
            {{"maxTotalThreadsPerThreadgroup", &Pipeline::max_threads},
             {"threadExecutionWidth", +[] { return 32; }},
             {"staticThreadgroupMemoryLength", &Pipeline::group_memory}}});

std::string emulated_mac() { return environment("TEMPER_EMULATED_MAC").value_or("m1"); }

// The device is new each time, so that it follows the environment and a leak of it shows. Null if there is
// none.
Device* new_device() {
  const std::string layout = environment("TEMPER_EMULATED_LANE_LAYOUT").value_or("apple");
  require(layout == "apple" || layout == "rows", "TEMPER_EMULATED_LANE_LAYOUT: wanted apple or rows, got {}",
          layout);
  use_apples_lane_layout(layout == "apple");

  const std::map<std::string, std::pair<std::string, UInteger>> macs{
      {"m1", {"Apple M1 (emulated)", 7}},
      {"m5", {"Apple M5 (emulated)", 10}},
      {"sandboxed", {"Apple M5 Max", 10}},
      {"virtual", {"Apple Paravirtual device", 5}},
      {"intel", {"Intel(R) UHD Graphics 630", 0}}};
  const std::string mac = emulated_mac();
  if (mac == "headless") return nullptr;
  require(macs.contains(mac),
          "TEMPER_EMULATED_MAC: wanted m1, m5, sandboxed, virtual, intel or headless, got {}", mac);
  auto* device = new Device;
  std::tie(device->model, device->apple_family) = macs.at(mac);
  return device;
}

}  // namespace

Buffer::Buffer(UInteger length, std::shared_ptr<UInteger> allocated)
    : bytes(length), allocated(std::move(allocated)) {
  *this->allocated += length;
}

UInteger Pipeline::max_threads() {
  return std::min<UInteger>(program->signature.entry.max_threads,
                            number_from("TEMPER_EMULATED_MAX_THREADS", 1024));
}

extern "C" Array* MTLCopyAllDevices() {
  auto* devices = new Array;
  if (Device* device = emulated_mac() == "sandboxed" ? nullptr : new_device())
    devices->items.emplace_back(device, release);
  return devices;
}

extern "C" Object* MTLCreateSystemDefaultDevice() {
  return dlopen("CoreGraphics", RTLD_NOW | RTLD_NOLOAD) != nullptr ? new_device() : nullptr;
}

}  // namespace temper::emulator::objc
