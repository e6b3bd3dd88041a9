#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "base/error.h"
#include "emulation/core/launch.h"
#include "emulation/core/memory.h"
#include "emulation/core/report.h"
#include "emulation/core/streams.h"

// What the stand-ins for CUDA and HIP have in common.
namespace temper::emulator {

// Values of CUresult and hipError_t, which agree wherever both have one.
enum Result {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialized = 3,
  kInvalidConfiguration = 9,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kInvalidContext = 201,
  kNoBinaryForGpu = 209,
  kInvalidHandle = 400,
  kIllegalState = 401,
  kNotFound = 500,
  kNotReady = 600,
  kIllegalAddress = 700,
  kMisalignedAddress = 716,
  kLaunchFailed = 719,
  kCaptureUnsupported = 900,
  kCaptureInvalidated = 901,
};

const char* describe_result(int result);  // null for an unknown one

template <class... Args>
Result refuse(Result result, fmt::format_string<Args...> format, Args&&... args) {
  report(fmt::format(format, std::forward<Args>(args)...));
  return result;
}

template <class T>
Result give(T* to, std::type_identity_t<T> value) {
  if (to == nullptr) return kInvalidValue;
  *to = value;
  return kSuccess;
}

// A device's memory, streams, events and graphs. Public functions that give a Result are the vendors' calls.
// The caller locks.
class ModuleDevice {
 public:
  explicit ModuleDevice(std::string_view vendor) : vendor_(vendor) {}
  ~ModuleDevice();

  DeviceMemory memory;
  Result fault = kSuccess;  // once a kernel has failed, every call does

  Result synchronize();
  Result allocate(void** address, size_t bytes);
  Result release(void* address);
  Result allocate_pinned(void** address, size_t bytes, unsigned flags);
  Result release_pinned(void* address);
  Result pin(void* address, size_t bytes, unsigned flags);
  Result map_pinned(void** mapped, void* address, unsigned flags);
  Result unpin(void* address);
  Result fill(void* to, unsigned char value, size_t bytes, void* stream);
  Result copy_to_device(void* to, const void* from, size_t bytes, void* stream);
  Result copy_to_host(void* to, void* from, size_t bytes, void* stream);

  Result create_stream(void** stream, unsigned flags);
  Result destroy_stream(void* stream);
  Result synchronize_stream(void* stream);
  Result stream_wait(void* stream, void* event, unsigned flags);
  Result create_event(void** event, unsigned flags);
  Result destroy_event(void* event);
  Result record_event(void* event, void* stream);
  Result synchronize_event(void* event);
  Result milliseconds_between(float* milliseconds, void* start, void* end);

  // The arguments are copied. As on a GPU, a fault is the result of the calls that wait for the kernel.
  Result launch(const EntryPoint& entry, const LaunchShape& shape, void* const* arguments, void* stream);
  // The same for host code that stands in for a kernel. `work` gives the fault, if there is one.
  Result launch(const std::function<Result()>& work, void* stream);
  // The same for a library's, whose fault is an Error.
  Result launch_for_library(const std::function<void(const DeviceMemory&)>& work, void* stream);

  // Only launches can be captured. Anything else on the stream, or a wait for the device, spoils the capture.
  Result begin_capture(void* stream, int mode);
  Result end_capture(void* stream, void** graph);
  Result instantiate_graph(void** instance, void* graph, unsigned long long flags);
  Result destroy_graph(void* graph, bool instance);
  Result launch_graph(void* instance, void* stream);

  // A module's variable, which may be copied from like device memory.
  void add_variable(const void* address, size_t bytes) { variables_[address] = bytes; }
  // To be called before anything is released that work might use.
  void expect_idle(std::string_view what);

 private:
  using Time = std::optional<std::chrono::steady_clock::time_point>;

  struct Event {
    bool timed = false;
    Mark mark;
    std::shared_ptr<Time> time;  // of its last record
  };

  struct Graph {
    std::vector<Command> launches;
    bool instance = false;
  };

  struct Capture {
    const void* stream;
    Graph graph;
    bool spoiled = false;
  };

  struct Pinned {
    size_t bytes;
    std::unique_ptr<GuardedBytes> ours;  // null for the program's own memory
  };

  // Runs `action` on a live stream that is not being captured.
  Result with_stream(const void* handle, std::string_view what, const std::function<Result(Stream&)>& action);
  Result spoil_capture(std::string_view what);
  Result check_range(std::string_view what, const void* address, size_t bytes) const;
  Result forget_pinned(void* address, bool ours);
  bool may_pin(size_t bytes) const;
  bool is_pinned(const void* address, size_t bytes) const;
  Event* find_event(const void* handle);
  void* keep(Graph graph);

  std::string_view vendor_;
  size_t max_pinned_ = bytes_in("TEMPER_EMULATED_MAX_PINNED").value_or(SIZE_MAX);
  Streams streams_;
  std::map<const void*, size_t> variables_;
  std::map<const void*, Pinned> pinned_;
  std::map<const void*, std::unique_ptr<Event>> events_;
  std::map<const void*, std::unique_ptr<Graph>> graphs_;
  std::optional<Capture> capture_;
};

}  // namespace temper::emulator

// CALL(CUDA's name, HIP's name, parameters, the call of ModuleDevice) for each call that they share.
// clang-format off
#define EMULATOR_SHARED_CALLS(CALL) \
  CALL(cuCtxSynchronize, hipDeviceSynchronize, (), synchronize()) \
  CALL(cuMemAlloc_v2, hipMalloc, (void** p, size_t n), allocate(p, n)) \
  CALL(cuMemFree_v2, hipFree, (void* p), release(p)) \
  CALL(cuMemHostAlloc, hipHostMalloc, (void** p, size_t n, unsigned f), allocate_pinned(p, n, f)) \
  CALL(cuMemFreeHost, hipHostFree, (void* p), release_pinned(p)) \
  CALL(cuMemHostRegister_v2, hipHostRegister, (void* p, size_t n, unsigned f), pin(p, n, f)) \
  CALL(cuMemHostGetDevicePointer_v2, hipHostGetDevicePointer, (void** to, void* p, unsigned f), map_pinned(to, p, f)) \
  CALL(cuMemHostUnregister, hipHostUnregister, (void* p), unpin(p)) \
  CALL(cuMemsetD8Async, hipMemsetD8Async, (void* p, unsigned char v, size_t n, void* s), fill(p, v, n, s)) \
  CALL(cuMemcpyHtoDAsync_v2, hipMemcpyHtoDAsync, (void* to, const void* from, size_t n, void* s), \
       copy_to_device(to, from, n, s)) \
  CALL(cuMemcpyDtoHAsync_v2, hipMemcpyDtoHAsync, (void* to, void* from, size_t n, void* s), \
       copy_to_host(to, from, n, s)) \
  CALL(cuStreamCreate, hipStreamCreateWithFlags, (void** s, unsigned f), create_stream(s, f)) \
  CALL(cuStreamDestroy_v2, hipStreamDestroy, (void* s), destroy_stream(s)) \
  CALL(cuStreamSynchronize, hipStreamSynchronize, (void* s), synchronize_stream(s)) \
  CALL(cuStreamWaitEvent, hipStreamWaitEvent, (void* s, void* e, unsigned f), stream_wait(s, e, f)) \
  CALL(cuEventCreate, hipEventCreateWithFlags, (void** e, unsigned f), create_event(e, f)) \
  CALL(cuEventDestroy_v2, hipEventDestroy, (void* e), destroy_event(e)) \
  CALL(cuEventRecord, hipEventRecord, (void* e, void* s), record_event(e, s)) \
  CALL(cuEventSynchronize, hipEventSynchronize, (void* e), synchronize_event(e)) \
  CALL(cuEventElapsedTime, hipEventElapsedTime, (float* ms, void* a, void* b), milliseconds_between(ms, a, b)) \
  CALL(cuStreamBeginCapture_v2, hipStreamBeginCapture, (void* s, int mode), begin_capture(s, mode)) \
  CALL(cuStreamEndCapture, hipStreamEndCapture, (void* s, void** g), end_capture(s, g)) \
  CALL(cuGraphInstantiateWithFlags, hipGraphInstantiateWithFlags, (void** i, void* g, unsigned long long f), \
       instantiate_graph(i, g, f)) \
  CALL(cuGraphLaunch, hipGraphLaunch, (void* i, void* s), launch_graph(i, s)) \
  CALL(cuGraphDestroy, hipGraphDestroy, (void* g), destroy_graph(g, /*instance=*/false))
// clang-format on
