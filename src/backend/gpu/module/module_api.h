#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "base/error.h"
#include "system/shared_library.h"

namespace temper::gpu {

// Turns a call's status into an Error.
struct StatusCheck {
  std::string_view vendor;
  std::function<const char*(int)> text_of;  // may give null

  void operator()(int status, std::string_view action) const {
    if (status == 0) return;
    const char* text = text_of(status);
    fail("{} cannot {}: {} (error {})", vendor, action, text != nullptr ? text : "unknown error", status);
  }

  // For a call that gives its result through its first parameter.
  template <class Result, class... Params, class... Args>
  Result result_of(std::string_view action, int (*call)(Result*, Params...), Args... args) const {
    Result result{};
    (*this)(call(&result, args...), action);
    return result;
  }
};

// The calls of CUDA and HIP that differ only in name, for one open device. CUDA's device pointer is a 64-bit
// integer, passed as a pointer is.
struct ModuleApi {
  static constexpr unsigned kNonBlocking = 1;  // a stream that is not ordered with the default one
  static constexpr unsigned kDisableTiming = 2;
  static constexpr int kCaptureModeRelaxed = 2;  // a library may allocate meanwhile

  std::function<SharedLibrary::Symbol(const char* in_cuda, const char* in_hip)> find;
  StatusCheck check;
  // The current device belongs to the calling thread, which another driver may have used since. A failure
  // here shows in the call that follows.
  std::function<void()> make_current;
  int (*synchronize)() = find("cuCtxSynchronize", "hipDeviceSynchronize");
  int (*memory_info)(size_t* available, size_t* total) = find("cuMemGetInfo_v2", "hipMemGetInfo");
  int (*allocate)(void**, size_t) = find("cuMemAlloc_v2", "hipMalloc");
  int (*free)(void*) = find("cuMemFree_v2", "hipFree");
  int (*allocate_pinned)(void**, size_t, unsigned flags) = find("cuMemHostAlloc", "hipHostMalloc");
  int (*free_pinned)(void*) = find("cuMemFreeHost", "hipHostFree");
  int (*pin)(void*, size_t, unsigned flags) = find("cuMemHostRegister_v2", "hipHostRegister");
  int (*map_pinned)(void**, void*, unsigned flags) = find("cuMemHostGetDevicePointer_v2",
                                                          "hipHostGetDevicePointer");
  int (*unpin)(void*) = find("cuMemHostUnregister", "hipHostUnregister");
  int (*fill)(void*, unsigned char, size_t, void* stream) = find("cuMemsetD8Async", "hipMemsetD8Async");
  int (*copy_to_device)(void*, const void*, size_t, void* stream) = find("cuMemcpyHtoDAsync_v2",
                                                                         "hipMemcpyHtoDAsync");
  int (*copy_to_host)(void*, void*, size_t, void* stream) = find("cuMemcpyDtoHAsync_v2",
                                                                 "hipMemcpyDtoHAsync");
  int (*create_stream)(void**, unsigned flags) = find("cuStreamCreate", "hipStreamCreateWithFlags");
  int (*destroy_stream)(void*) = find("cuStreamDestroy_v2", "hipStreamDestroy");
  int (*synchronize_stream)(void*) = find("cuStreamSynchronize", "hipStreamSynchronize");
  int (*stream_wait)(void* stream, void* event, unsigned flags) = find("cuStreamWaitEvent",
                                                                       "hipStreamWaitEvent");
  int (*create_event)(void**, unsigned flags) = find("cuEventCreate", "hipEventCreateWithFlags");
  int (*destroy_event)(void*) = find("cuEventDestroy_v2", "hipEventDestroy");
  int (*record_event)(void* event, void* stream) = find("cuEventRecord", "hipEventRecord");
  int (*synchronize_event)(void*) = find("cuEventSynchronize", "hipEventSynchronize");
  int (*milliseconds_between)(float*, void* start, void* end) = find("cuEventElapsedTime",
                                                                     "hipEventElapsedTime");
  int (*load_module)(void**, const void*) = find("cuModuleLoadData", "hipModuleLoadData");
  int (*unload_module)(void*) = find("cuModuleUnload", "hipModuleUnload");
  int (*module_function)(void**, void*, const char*) = find("cuModuleGetFunction", "hipModuleGetFunction");
  int (*launch)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void* stream,
                void**, void**) = find("cuLaunchKernel", "hipModuleLaunchKernel");
  int (*begin_capture)(void* stream, int mode) = find("cuStreamBeginCapture_v2", "hipStreamBeginCapture");
  int (*end_capture)(void* stream, void** graph) = find("cuStreamEndCapture", "hipStreamEndCapture");
  int (*destroy_graph)(void*) = find("cuGraphDestroy", "hipGraphDestroy");
  int (*instantiate_graph)(void**, void* graph,
                           unsigned long long flags) = find("cuGraphInstantiateWithFlags",
                                                            "hipGraphInstantiateWithFlags");
  int (*destroy_instance)(void*) = find("cuGraphExecDestroy", "hipGraphExecDestroy");
  int (*launch_graph)(void* instance, void* stream) = find("cuGraphLaunch", "hipGraphLaunch");

  const ModuleApi& current() const {
    make_current();
    return *this;
  }

  // For releasing what work under way may be using.
  const ModuleApi& settled() const {
    current().synchronize();
    return *this;
  }

  // Streams and events must not outlive this object.
  std::shared_ptr<void> new_stream() const {
    return {check.result_of("make a stream", current().create_stream, kNonBlocking),
            [this](void* released) { settled().destroy_stream(released); }};
  }

  std::shared_ptr<void> new_event(bool timed = false) const {
    return {check.result_of("make an event", current().create_event, timed ? 0 : kDisableTiming),
            [this](void* released) { current().destroy_event(released); }};
  }
};

}  // namespace temper::gpu
