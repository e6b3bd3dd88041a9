#include "backend/gpu/module_driver.h"

#include "base/error.h"
#include "base/log.h"

namespace temper::gpu {
namespace {

constexpr int kOutOfMemory = 2;  // in both CUresult and hipError_t

void* address_of(BufferView view) { return static_cast<char*>(view.buffer) + view.offset; }

}  // namespace

void StatusCheck::operator()(int status, std::string_view action) const {
  if (status == 0) return;
  const char* text = text_of(status);
  fail("{} cannot {}: {} (error {})", vendor, action, text != nullptr ? text : "unknown error", status);
}

struct ModuleDriver::Kernel {
  std::string binary;  // outlives the module, since HIP makes no copy of it
  std::shared_ptr<void> module;
  void* function = nullptr;
  unsigned group_bytes = 0;
};

int64_t ModuleDriver::available_bytes() const {
  size_t available = 0;
  size_t total = 0;
  api_.check(current().memory_info(&available, &total), "measure free memory");
  return static_cast<int64_t>(available);
}

std::shared_ptr<void> ModuleDriver::allocate(int64_t bytes) {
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

void ModuleDriver::write(BufferView to, const void* from, int64_t bytes) {
  api_.check(current().copy_to_device(address_of(to), from, bytes), "copy to the device");
}

void ModuleDriver::read(BufferView from, void* to, int64_t bytes) {
  api_.check(current().copy_to_host(to, address_of(from), bytes), "copy from the device");
}

std::vector<BuiltKernel> ModuleDriver::build(std::span<const KernelText> texts) {
  std::vector<BuiltKernel> built;
  for (Compiled& compiled : compile_all(*device_.compiler, texts)) {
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
  std::vector<void*> addresses(launch.buffers.size());
  std::vector<void*> arguments{const_cast<std::byte*>(launch.params.data())};
  for (size_t i = 0; i < addresses.size(); ++i) {
    addresses[i] = address_of(launch.buffers[i]);
    arguments.push_back(static_cast<void*>(&addresses[i]));
  }
  api_.check(current().launch(kernel.function, launch.grid.x, launch.grid.y, launch.grid.z, launch.threads, 1,
                              1, kernel.group_bytes, nullptr, arguments.data(), nullptr),
             "launch a kernel");
}

void ModuleDriver::wait() { api_.check(current().synchronize(), "finish its work"); }

const ModuleApi& ModuleDriver::current() const {
  make_current();
  return api_;
}

const ModuleApi& ModuleDriver::settled() const {
  current().synchronize();
  return api_;
}

std::shared_ptr<ModuleDriver::Kernel> ModuleDriver::load_kernel(std::string binary,
                                                                const std::string& entry) {
  auto kernel = std::make_shared<Kernel>();
  kernel->binary = std::move(binary);
  void* module = nullptr;
  api_.check(current().load_module(&module, kernel->binary.data()), "load a kernel");
  kernel->module = {module, [this](void* released) { settled().unload_module(released); }};
  api_.check(api_.module_function(&kernel->function, module, entry.c_str()), "find a kernel");
  kernel->group_bytes = dynamic_group_bytes(module, kernel->function);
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
