#pragma once

#include <functional>
#include <memory>
#include <string>

#include "backend/gpu/compiler.h"
#include "backend/gpu/driver.h"

// What the CUDA and HIP drivers have in common. HIP copies CUDA's driver API call for call.
namespace temper::gpu {

// Turns a call's status into an Error.
struct StatusCheck {
  std::string_view vendor;
  std::function<const char*(int)> text_of;  // may give null

  void operator()(int status, std::string_view action) const;
};

// The calls that differ only in name. CUDA's device pointer is a 64-bit integer, passed as a pointer is.
struct ModuleApi {
  StatusCheck check;
  int (*synchronize)();
  int (*memory_info)(size_t* available, size_t* total);
  int (*allocate)(void**, size_t);
  int (*free)(void*);
  int (*fill)(void*, unsigned char, size_t);
  int (*copy_to_device)(void*, const void*, size_t);
  int (*copy_to_host)(void*, void*, size_t);
  int (*load_module)(void**, const void*);
  int (*unload_module)(void*);
  int (*module_function)(void**, void*, const char*);
  int (*launch)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**,
                void**);
};

struct FoundDevice {
  DeviceInfo info;
  Chip chip;
  std::unique_ptr<Compiler> compiler;
};

// Everything goes through the default stream, which keeps copies and kernels in order.
class ModuleDriver : public Driver {
 public:
  ModuleDriver(ModuleApi api, FoundDevice device) : api_(std::move(api)), device_(std::move(device)) {}

  const DeviceInfo& info() const override { return device_.info; }
  const Chip& chip() const override { return device_.chip; }
  std::string compiler() const override { return device_.compiler->name(); }

  int64_t available_bytes() const override;
  std::shared_ptr<void> allocate(int64_t bytes) override;
  void write(BufferView to, const void* from, int64_t bytes) override;
  void read(BufferView from, void* to, int64_t bytes) override;

  std::vector<BuiltKernel> build(std::span<const KernelText> texts) override;
  void launch(void* handle, const Launch& launch) override;
  void wait() override;

 protected:
  // The current device belongs to the calling thread, which another driver may have used since. A failure
  // here shows in the call that follows.
  virtual void make_current() const = 0;
  // Readies a kernel that has just been loaded, and gives the bytes of group memory that its launches ask
  // for.
  virtual unsigned dynamic_group_bytes(void* /*module*/, void* /*function*/) { return 0; }

 private:
  struct Kernel;

  const ModuleApi& current() const;
  const ModuleApi& settled() const;
  std::shared_ptr<Kernel> load_kernel(std::string binary, const std::string& entry);

  ModuleApi api_;
  FoundDevice device_;
};

// Asks for each of `count()` devices, and keeps the last Error as the problem.
Survey survey_devices(bool hardware_seen, const std::function<int()>& count,
                      const std::function<DeviceInfo(int)>& describe);

}  // namespace temper::gpu
