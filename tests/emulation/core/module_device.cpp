#include "emulation/core/module_device.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "base/files.h"

namespace temper::emulator {
namespace {

constexpr unsigned kNonBlocking = 1;
constexpr unsigned kDisableTiming = 2;
constexpr int kRelaxedCapture = 2;

Result no_model_for(unsigned flags) { return refuse(kInvalidValue, "flags {} have no model", flags); }

Result result_of(const Fault& fault) {
  if (fault.kind == Fault::Kind::kAddress) return kIllegalAddress;
  return fault.kind == Fault::Kind::kMisaligned ? kMisalignedAddress : kLaunchFailed;
}

Result check_pointers(const DeviceMemory& memory, const EntryPoint& entry, void* const* arguments) {
  for (int i = 0; i < entry.parameter_count; ++i) {
    if (entry.parameters[i].is_pointer && !memory.holds(*static_cast<void**>(arguments[i]), 1))
      return refuse(kInvalidValue, "{}: argument {} is not in a live allocation of this device", entry.name,
                    i);
  }
  return kSuccess;
}

}  // namespace

const char* describe_result(int result) {
  static const std::map<int, const char*> texts{
      {kSuccess, "no error"},
      {kInvalidValue, "invalid argument"},
      {kOutOfMemory, "out of memory"},
      {kNotInitialized, "initialization error"},
      {kInvalidConfiguration, "invalid configuration argument"},
      {kNoDevice, "no capable device is detected"},
      {kInvalidDevice, "invalid device ordinal"},
      {kInvalidImage, "device kernel image is invalid"},
      {kInvalidContext, "invalid device context"},
      {kNoBinaryForGpu, "no kernel image is available"},
      {kInvalidHandle, "invalid resource handle"},
      {kIllegalState, "the operation cannot be performed in the present state"},
      {kNotFound, "named symbol not found"},
      {kNotReady, "device not ready"},
      {kIllegalAddress, "an illegal memory access was encountered"},
      {kMisalignedAddress, "misaligned address"},
      {kLaunchFailed, "unspecified launch failure"},
      {kCaptureUnsupported, "operation not permitted when stream is capturing"},
      {kCaptureInvalidated, "operation failed due to a previous error during capture"}};
  return texts.contains(result) ? texts.at(result) : nullptr;
}

ModuleDevice::~ModuleDevice() {
  if (fault != kSuccess) return;
  const auto expect_none = [&](size_t count, std::string_view what) {
    if (count > 0) violation(fmt::format("{} {} {} were never freed", count, vendor_, what));
  };
  expect_none(memory.count(), "allocations");
  expect_none(pinned_.size(), "pinned buffers");
  expect_none(streams_.count(), "streams");
  expect_none(events_.size(), "events");
  expect_none(graphs_.size(), "graphs");
}

Result ModuleDevice::synchronize() {
  if (capture_) return spoil_capture("a wait for the device");
  streams_.run_all();
  return fault;
}

void ModuleDevice::expect_idle(std::string_view what) {
  if (streams_.busy()) violation(fmt::format("{} was released while work was under way", what));
  streams_.run_all();
}

Result ModuleDevice::allocate(void** address, size_t bytes) {
  if (address == nullptr || bytes == 0) return kInvalidValue;
  *address = memory.allocate(bytes);
  return *address != nullptr ? kSuccess : kOutOfMemory;
}

Result ModuleDevice::release(void* address) {
  expect_idle("device memory");
  if (address == nullptr || memory.release(address)) return kSuccess;
  violation(fmt::format("{} was freed, but is not a live allocation of this device", address));
  return kInvalidValue;
}

Result ModuleDevice::allocate_pinned(void** address, size_t bytes, unsigned flags) {
  if (flags != 0) return no_model_for(flags);
  if (address == nullptr || bytes == 0) return kInvalidValue;
  if (!may_pin(bytes)) return kOutOfMemory;
  auto ours = std::make_unique<GuardedBytes>(bytes);
  *address = ours->data();
  pinned_[*address] = {bytes, std::move(ours)};
  return kSuccess;
}

Result ModuleDevice::pin(void* address, size_t bytes, unsigned flags) {
  if (flags != 0) return no_model_for(flags);
  if (address == nullptr || bytes == 0 || is_pinned(address, 1)) return kInvalidValue;
  if (!may_pin(bytes)) return kOutOfMemory;
  pinned_[address] = {bytes, nullptr};
  return kSuccess;
}

Result ModuleDevice::map_pinned(void** mapped, void* address, unsigned flags) {
  const auto found = pinned_.find(address);
  if (flags != 0 || found == pinned_.end()) return kInvalidValue;
  memory.map(address, found->second.bytes);
  *mapped = address;
  return kSuccess;
}

Result ModuleDevice::release_pinned(void* address) { return forget_pinned(address, /*ours=*/true); }
Result ModuleDevice::unpin(void* address) { return forget_pinned(address, /*ours=*/false); }

Result ModuleDevice::forget_pinned(void* address, bool ours) {
  expect_idle("pinned memory");
  const auto found = pinned_.find(address);
  if (found == pinned_.end() || (found->second.ours != nullptr) != ours) {
    violation(fmt::format("{} was released, but was not pinned by the matching call", address));
    return kInvalidValue;
  }
  memory.unmap(address);
  pinned_.erase(found);
  return kSuccess;
}

bool ModuleDevice::may_pin(size_t bytes) const {
  for (const auto& [address, pinned] : pinned_) bytes += pinned.bytes;
  return bytes <= max_pinned_;
}

bool ModuleDevice::is_pinned(const void* address, size_t bytes) const {
  auto found = pinned_.upper_bound(address);
  if (found == pinned_.begin()) return false;
  --found;
  const size_t offset = static_cast<const char*>(address) - static_cast<const char*>(found->first);
  return offset + bytes <= found->second.bytes;
}

Result ModuleDevice::check_range(std::string_view what, const void* address, size_t bytes) const {
  const auto variable = variables_.find(address);
  if (memory.holds(address, bytes) || (variable != variables_.end() && bytes <= variable->second))
    return kSuccess;
  return refuse(kInvalidValue, "{}: {} bytes at {} are not in one live allocation", what, bytes, address);
}

// Zeros many pages by dropping them, so that a huge buffer costs only what is used of it.
static void fill_bytes(char* to, unsigned char value, size_t bytes) {
  const size_t page = sysconf(_SC_PAGESIZE);
  const size_t head = -reinterpret_cast<uintptr_t>(to) % page;
  const size_t dropped = value == 0 && bytes >= size_t{1} << 30 ? (bytes - head) / page * page : 0;
  if (dropped > 0 && madvise(to + head, dropped, MADV_DONTNEED) == 0) {
    std::memset(to, 0, head);
    std::memset(to + head + dropped, 0, bytes - head - dropped);
  } else {
    std::memset(to, value, bytes);
  }
}

Result ModuleDevice::fill(void* to, unsigned char value, size_t bytes, void* stream) {
  return with_stream(stream, "a fill", [&](Stream& found) {
    if (const Result result = check_range("a fill", to, bytes)) return result;
    streams_.submit(found, {.finish = [=] { fill_bytes(static_cast<char*>(to), value, bytes); }});
    return kSuccess;
  });
}

Result ModuleDevice::copy_to_device(void* to, const void* from, size_t bytes, void* stream) {
  return with_stream(stream, "a copy", [&](Stream& found) {
    if (const Result result = check_range("a copy to the device", to, bytes)) return result;
    // It would make the host wait, and ROCm is reported to crawl or hang if the pages are a mapped file's.
    if (!is_pinned(from, bytes)) return refuse(kInvalidValue, "a copy from pageable memory has no model");
    streams_.submit(found, copy_command(to, from, bytes));
    return kSuccess;
  });
}

Result ModuleDevice::copy_to_host(void* to, void* from, size_t bytes, void* stream) {
  return with_stream(stream, "a copy", [&](Stream& found) {
    if (const Result result = check_range("a copy to the host", from, bytes)) return result;
    streams_.submit(found, copy_command(to, from, bytes));
    return kSuccess;
  });
}

Result ModuleDevice::with_stream(const void* handle, std::string_view what,
                                 const std::function<Result(Stream&)>& action) {
  Stream* stream = streams_.find(handle);
  if (stream == nullptr) return refuse(kInvalidHandle, "{} needs a live stream other than the default", what);
  return capture_ && capture_->stream == handle ? spoil_capture(what) : action(*stream);
}

Result ModuleDevice::create_stream(void** stream, unsigned flags) {
  return flags == kNonBlocking ? give(stream, streams_.create()) : no_model_for(flags);
}

Result ModuleDevice::destroy_stream(void* stream) {
  return with_stream(stream, "its destruction", [&](Stream& found) {
    streams_.run_to(found.end());
    found.destroyed = true;
    return kSuccess;
  });
}

Result ModuleDevice::synchronize_stream(void* stream) {
  return with_stream(stream, "a wait", [&](Stream& found) {
    streams_.run_to(found.end());
    return fault;
  });
}

Result ModuleDevice::stream_wait(void* stream, void* event, unsigned flags) {
  if (flags != 0) return no_model_for(flags);
  if (find_event(event) == nullptr) return kInvalidHandle;
  return with_stream(stream, "a wait", [&](Stream& found) {
    streams_.submit(found, {.after = find_event(event)->mark});
    return kSuccess;
  });
}

ModuleDevice::Event* ModuleDevice::find_event(const void* handle) {
  const auto found = events_.find(handle);
  return found != events_.end() ? found->second.get() : nullptr;
}

Result ModuleDevice::create_event(void** event, unsigned flags) {
  if (flags != 0 && flags != kDisableTiming) return no_model_for(flags);
  if (event == nullptr) return kInvalidValue;
  auto made = std::make_unique<Event>(Event{.timed = flags == 0});
  *event = made.get();
  events_[*event] = std::move(made);
  return kSuccess;
}

Result ModuleDevice::destroy_event(void* event) {
  if (events_.erase(event) == 1) return kSuccess;
  violation("an event was destroyed, but is not alive");
  return kInvalidHandle;
}

Result ModuleDevice::record_event(void* event, void* stream) {
  Event* recorded = find_event(event);
  if (recorded == nullptr) return kInvalidHandle;
  return with_stream(stream, "an event", [&](Stream& found) {
    if (recorded->timed) {
      recorded->time = std::make_shared<Time>();
      streams_.submit(found,
                      {.finish = [time = recorded->time] { *time = std::chrono::steady_clock::now(); }});
    }
    recorded->mark = found.end();
    return kSuccess;
  });
}

Result ModuleDevice::synchronize_event(void* event) {
  if (find_event(event) == nullptr) return kInvalidHandle;
  streams_.run_to(find_event(event)->mark);
  return fault;
}

Result ModuleDevice::milliseconds_between(float* milliseconds, void* start, void* end) {
  const Event* first = find_event(start);
  const Event* last = find_event(end);
  if (first == nullptr || last == nullptr || !first->time || !last->time) return kInvalidHandle;
  if (!*first->time || !*last->time) return kNotReady;
  return give(milliseconds, std::chrono::duration<float, std::milli>(**last->time - **first->time).count());
}

Result ModuleDevice::launch(const EntryPoint& entry, const LaunchShape& shape, void* const* arguments,
                            void* stream) {
  if (arguments == nullptr && entry.parameter_count > 0) return kInvalidValue;
  if (const Result result = check_pointers(memory, entry, arguments)) return result;
  std::vector<std::vector<char>> values;
  for (int i = 0; i < entry.parameter_count; ++i) {
    const char* value = static_cast<const char*>(arguments[i]);
    values.emplace_back(value, value + entry.parameters[i].size);
  }
  const auto work = [this, &entry, shape, values]() mutable {
    std::vector<void*> copies(values.size());
    for (size_t i = 0; i < values.size(); ++i) copies[i] = values[i].data();
    // A graph may have outlived its memory.
    if (check_pointers(memory, entry, copies.data()) != kSuccess) return kIllegalAddress;
    const auto failure = emulator::launch(entry, shape, copies.data());
    return failure ? result_of(*failure) : kSuccess;
  };
  return launch(work, stream);
}

Result ModuleDevice::launch(const std::function<Result()>& work, void* stream) {
  Command command{.finish = [this, work] {
    if (fault == kSuccess) fault = work();
    if (fault != kSuccess) streams_.abandon();
  }};
  if (capture_ && capture_->stream == stream) {
    capture_->graph.launches.push_back(std::move(command));
    return capture_->spoiled ? kCaptureInvalidated : kSuccess;
  }
  return with_stream(stream, "a launch", [&](Stream& found) {
    streams_.submit(found, std::move(command));
    return kSuccess;
  });
}

Result ModuleDevice::launch_for_library(const std::function<void(const DeviceMemory&)>& work, void* stream) {
  const auto kernel = [this, work] {
    try {
      work(memory);
      return kSuccess;
    } catch (const Error& error) {
      return refuse(kIllegalAddress, "a library's kernel: {}", error.what());
    }
  };
  return launch(kernel, stream);
}

Result ModuleDevice::spoil_capture(std::string_view what) {
  capture_->spoiled = true;
  return refuse(kCaptureUnsupported, "{} cannot be captured", what);
}

Result ModuleDevice::begin_capture(void* stream, int mode) {
  if (mode != kRelaxedCapture) return refuse(kInvalidValue, "capture mode {} has no model", mode);
  if (capture_) return kIllegalState;
  return with_stream(stream, "a capture", [&](Stream&) {
    capture_ = Capture{.stream = stream};
    return kSuccess;
  });
}

Result ModuleDevice::end_capture(void* stream, void** graph) {
  if (!capture_ || capture_->stream != stream || graph == nullptr) return kIllegalState;
  *graph = capture_->spoiled ? nullptr : keep(std::move(capture_->graph));
  capture_.reset();
  return *graph != nullptr ? kSuccess : kCaptureInvalidated;
}

void* ModuleDevice::keep(Graph graph) {
  auto kept = std::make_unique<Graph>(std::move(graph));
  void* handle = kept.get();
  graphs_[handle] = std::move(kept);
  return handle;
}

Result ModuleDevice::instantiate_graph(void** instance, void* graph, unsigned long long flags) {
  if (flags != 0) return no_model_for(flags);
  if (environment("TEMPER_EMULATED_FAILURE") == "graph") return kOutOfMemory;
  if (!graphs_.contains(graph) || graphs_[graph]->instance) return kInvalidValue;
  return give(instance, keep({graphs_[graph]->launches, /*instance=*/true}));
}

Result ModuleDevice::destroy_graph(void* graph, bool instance) {
  if (!graphs_.contains(graph) || graphs_[graph]->instance != instance) {
    violation("a graph was destroyed, but is not alive or is of the other kind");
    return kInvalidValue;
  }
  graphs_.erase(graph);
  return kSuccess;
}

Result ModuleDevice::launch_graph(void* instance, void* stream) {
  if (!graphs_.contains(instance) || !graphs_[instance]->instance) return kInvalidValue;
  return with_stream(stream, "a graph's launch", [&](Stream& found) {
    for (const Command& command : graphs_[instance]->launches) streams_.submit(found, command);
    return kSuccess;
  });
}

}  // namespace temper::emulator
