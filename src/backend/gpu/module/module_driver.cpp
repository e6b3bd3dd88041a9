#include "backend/gpu/module/module_driver.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/error.h"
#include "base/integers.h"
#include "base/log.h"
#include "base/scope_exit.h"
#include "system/machine.h"

namespace temper::gpu {
namespace {

constexpr int kOutOfMemory = 2;  // in both CUresult and hipError_t

// Bytes in each staging buffer. A weight's parts are large enough to be worth sharing among threads.
constexpr int64_t kWriteStagingBytes = 2 * kMiB;
constexpr int64_t kLoadStagingBytes = 32 * kMiB;

}  // namespace

ModuleDriver::ModuleDriver(ModuleApi api, FoundDevice device)
    : api_(std::move(api)),
      device_(std::move(device)),
      stream_(api_.new_stream()),
      transfer_stream_(api_.new_stream()),
      order_event_(api_.new_event()),
      writes_(api_, stream_.get(), kWriteStagingBytes),
      loads_(api_, stream_.get(), kLoadStagingBytes) {}

// ROCm has called more free than a Strix Halo has in all, and knows nothing of what the host is using.
int64_t ModuleDriver::available_bytes() const {
  int64_t available = std::max<int64_t>(0, info().memory_bytes - allocated_bytes_);
  if (device_.reports_free_memory) {
    size_t total = 0;
    const size_t reported = api_.check.result_of("measure free memory", api_.current().memory_info, &total);
    available = std::min(available, static_cast<int64_t>(reported));
  }
  return device_.takes_host_memory ? std::min(available, cpu::machine_memory().available) : available;
}

// Whether a GPU's memory is charged to the container depends on the kernel, so its limit is only preferred.
int64_t ModuleDriver::free_bytes() const {
  return std::min(available_bytes(), device_.takes_host_memory ? cpu::usable_memory().available : INT64_MAX);
}

std::shared_ptr<void> ModuleDriver::allocate(int64_t bytes) {
  refuse_in_record("an allocation");
  void* address = nullptr;
  const int status = api_.current().allocate(&address, bytes);
  if (status == kOutOfMemory) {
    fail(ErrorCode::kOutOfMemory, "{} is out of memory: wanted {} more, {} is free", info().id,
         format_bytes(bytes), format_bytes(available_bytes()));
  }
  api_.check(status, "allocate memory");
  allocated_bytes_ += bytes;
  std::shared_ptr<void> buffer(address, [this, bytes](void* released) {
    api_.settled().free(released);
    allocated_bytes_ -= bytes;
  });
  api_.check(api_.fill(address, 0, bytes, stream_.get()), "clear memory");
  return buffer;
}

void ModuleDriver::write(BufferView to, const void* from, int64_t bytes) {
  refuse_in_record("a write");
  writes_.write(address_of(to), bytes, [from](int64_t first, std::span<char> part) {
    std::memcpy(part.data(), static_cast<const char*>(from) + first, part.size());
  });
}

void ModuleDriver::read(BufferView from, void* to, int64_t bytes) {
  refuse_in_record("a read");
  api_.check(api_.copy_to_host(to, address_of(from), bytes, stream()), "copy from the device");
  api_.check(api_.synchronize_stream(stream_.get()), "copy from the device");
}

std::vector<BuiltKernel> ModuleDriver::build(std::span<const KernelText> texts) {
  std::vector<BuiltKernel> built;
  for (Compiled& compiled : compile_all(device_.compiler, texts)) {
    try {
      if (compiled.binary.empty()) throw Error(compiled.diagnostics);
      built.push_back({load_kernel(std::move(compiled.binary), texts[built.size()].entry), ""});
    } catch (const Error& error) {
      built.push_back({nullptr, error.what()});
    }
  }
  return built;
}

void ModuleDriver::launch(void* handle, const Launch& launch) {
  const auto& kernel = *static_cast<const Kernel*>(handle);
  constexpr size_t kMaxBuffers = 30;  // as on Metal
  TEMPER_ASSERT(launch.buffers.size() <= kMaxBuffers);
  std::array<void*, kMaxBuffers> addresses{};
  std::array<void*, 1 + kMaxBuffers> arguments{const_cast<std::byte*>(launch.params.data())};
  for (size_t i = 0; i < launch.buffers.size(); ++i) {
    addresses[i] = address_of(launch.buffers[i]);
    arguments[1 + i] = static_cast<void*>(&addresses[i]);
  }
  api_.check(start(kernel, launch, arguments.data()), "launch a kernel");
}

int ModuleDriver::start(const Kernel& kernel, const Launch& launch, void** arguments) {
  return api_.launch(kernel.function, launch.grid.x, launch.grid.y, launch.grid.z, launch.threads, 1, 1,
                     kernel.group_bytes, stream(), arguments, nullptr);
}

void ModuleDriver::wait() {
  refuse_in_record("a wait");
  api_.check(api_.current().synchronize(), "finish its work");
}

void ModuleDriver::load(BufferView to, int64_t bytes, const Fill& fill) {
  refuse_in_record("a write");
  (bytes <= kWriteStagingBytes ? writes_ : loads_).write(address_of(to), bytes, fill);
}

void* ModuleDriver::map_host(void* host) {
  if (!host_buffers_.is_pinned(host)) {
    fail(ErrorCode::kOutOfMemory,
         "the experts that do not fit on the GPU must be in pinned memory, and the system allows too little "
         "of it: "
         "use a smaller model or --quantize nf4");
  }
  void* address = nullptr;
  api_.check(api_.map_pinned(&address, host, 0), "map the host's memory");
  return address;
}

void ModuleDriver::start_transfer(Direction direction, BufferView device, void* host, int64_t bytes) {
  refuse_in_record("a transfer");
  if (!host_buffers_.is_pinned(host)) return Driver::start_transfer(direction, device, host, bytes);
  void* side = transfer_stream_.get();
  order(stream_.get(), side);
  api_.check(direction == Direction::kToDevice ? api_.copy_to_device(address_of(device), host, bytes, side)
                                               : api_.copy_to_host(host, address_of(device), bytes, side),
             "start a transfer");
  stream_is_behind_ = host_is_behind_ = true;
}

void ModuleDriver::finish_transfers() {
  refuse_in_record("a transfer");
  if (std::exchange(stream_is_behind_, false)) order(transfer_stream_.get(), stream_.get());
}

void ModuleDriver::wait_for_transfers() {
  refuse_in_record("a use of the host's memory");
  if (std::exchange(host_is_behind_, false))
    api_.check(api_.current().synchronize_stream(transfer_stream_.get()), "finish its work");
}

Timing ModuleDriver::time(const std::function<void()>& work) {
  refuse_in_record("a timing");
  const std::shared_ptr<void> start = api_.new_event(/*timed=*/true);
  const std::shared_ptr<void> end = api_.new_event(/*timed=*/true);
  api_.check(api_.record_event(start.get(), stream()), "mark its work");
  work();
  api_.check(api_.record_event(end.get(), stream()), "mark its work");
  return [this, start, end] {
    api_.check(api_.current().synchronize_event(end.get()), "finish its work");
    return api_.check.result_of("time its work", api_.milliseconds_between, start.get(), end.get()) / 1e3;
  };
}

void* ModuleDriver::stream() const {
  api_.make_current();
  return stream_.get();
}

std::function<void()> ModuleDriver::record(const std::function<void()>& work) {
  void* made = api_.check.result_of("prepare a graph", api_.instantiate_graph, capture(work).get(), 0);
  const std::shared_ptr<void> graph(made, [this](void* released) {
    (device_.keeps_running_graphs ? api_.current() : api_.settled()).destroy_instance(released);
  });
  return [this, graph] { api_.check(api_.launch_graph(graph.get(), stream()), "launch a graph"); };
}

// Whatever happens, the capture is ended: until then the stream runs nothing.
std::shared_ptr<void> ModuleDriver::capture(const std::function<void()>& work) {
  void* graph = nullptr;
  api_.check(api_.begin_capture(stream(), ModuleApi::kCaptureModeRelaxed), "start a graph");
  launches_only_ = true;
  const ScopeExit done([this] { launches_only_ = false; });
  try {
    work();
  } catch (...) {
    if (api_.end_capture(stream(), &graph) == 0) api_.destroy_graph(graph);
    throw;
  }
  api_.check(api_.end_capture(stream(), &graph), "capture a graph");
  return {graph, api_.destroy_graph};
}

// A graph would keep the device's half of a copy or a wait, and lose the host's.
void ModuleDriver::refuse_in_record(std::string_view what) const {
  if (launches_only_) fail("{} cannot be recorded", what);
}

// A wait keeps the event as it was then, so one event serves every time.
void ModuleDriver::order(void* earlier, void* later) {
  api_.check(api_.current().record_event(order_event_.get(), earlier), "mark its work");
  api_.check(api_.stream_wait(later, order_event_.get(), 0), "order its work");
}

std::shared_ptr<ModuleDriver::Kernel> ModuleDriver::load_kernel(std::string binary,
                                                                const std::string& entry) {
  auto kernel = std::make_shared<Kernel>();
  kernel->binary = std::move(binary);
  void* module = api_.check.result_of("load a kernel", api_.current().load_module, kernel->binary.data());
  kernel->module = {module, [this](void* released) { api_.settled().unload_module(released); }};
  api_.check(api_.module_function(&kernel->function, module, entry.c_str()), "find a kernel");
  ready(*kernel);
  return kernel;
}

Survey survey_devices(bool hardware_seen, const std::function<int()>& count,
                      const std::function<DeviceInfo(int)>& describe) {
  Survey found{.hardware_seen = hardware_seen};
  try {
    for (int index = 0, devices = count(); index < devices; ++index) {
      found.hardware_seen = true;
      try {
        found.devices.push_back(describe(index));
      } catch (const Error& error) {
        found.problem = fmt::format("device {}: {}", index, error.what());
      }
    }
  } catch (const Error& error) {
    found.problem = error.what();
  }
  return found;
}

}  // namespace temper::gpu
