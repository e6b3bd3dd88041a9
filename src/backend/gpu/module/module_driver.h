#pragma once

#include <functional>
#include <memory>
#include <string>

#include "backend/gpu/compile/compiler.h"
#include "backend/gpu/driver.h"
#include "backend/gpu/module/module_api.h"
#include "backend/gpu/module/pinned_memory.h"

// What the CUDA and HIP drivers have in common. HIP copies CUDA's driver API call for call.
namespace temper::gpu {

inline char* address_of(BufferView view) { return static_cast<char*>(view.buffer) + view.offset; }
inline char* address_of(const Tensor& tensor) { return address_of(view_of(tensor)); }

struct FoundDevice {
  DeviceInfo info;
  Chip chip;
  Compiler compiler;
  bool takes_host_memory = false;     // and has none of its own
  bool reports_free_memory = true;    // in a way that can be believed
  bool has_graphs = false;            // that are sound, and worth using
  bool keeps_running_graphs = false;  // one that is destroyed is freed only when it has finished
};

// One stream keeps kernels, writes, reads and fills in order. Transfers have a second, tied to it by events.
class ModuleDriver : public Driver {
 public:
  ModuleDriver(ModuleApi api, FoundDevice device);

  const DeviceInfo& info() const override { return device_.info; }
  const Chip& chip() const override { return device_.chip; }
  std::string compiler() const override { return device_.compiler.name; }

  int64_t available_bytes() const override;
  int64_t free_bytes() const override;
  std::shared_ptr<void> allocate(int64_t bytes) override;
  void write(BufferView to, const void* from, int64_t bytes) override;
  void read(BufferView from, void* to, int64_t bytes) override;

  std::vector<BuiltKernel> build(std::span<const KernelText> texts) override;
  void launch(void* handle, const Launch& launch) override;
  void wait() override;

  void load(BufferView to, int64_t bytes, const Fill& fill) override;
  void finish_loading() override { loads_.release(); }
  std::shared_ptr<void> allocate_on_host(int64_t bytes) override { return host_buffers_.allocate(bytes); }
  bool can_map_host() const override { return !is_wsl(); }  // which pins too little
  void* map_host(void* host) override;
  void start_transfer(Direction direction, BufferView device, void* host, int64_t bytes) override;
  void finish_transfers() override;
  void wait_for_transfers() override;
  Timing time(const std::function<void()>& work) override;
  bool can_record() const override { return device_.has_graphs; }
  std::function<void()> record(const std::function<void()>& work) override;

  // The stream of kernels, with the device made current.
  void* stream() const;
  const ModuleApi& api() const { return api_; }
  bool is_recording() const { return launches_only_; }
  // Makes what follows on one stream wait for what is on the other now.
  void order(void* earlier, void* later);

 protected:
  struct Kernel {
    std::string binary;  // outlives the module, since HIP makes no copy of it
    std::shared_ptr<void> module;
    void* function = nullptr;
    unsigned group_bytes = 0;   // the group memory that its launches ask for
    bool starts_early = false;  // by programmatic dependent launch
  };

  // Completes a kernel that has just been loaded.
  virtual void ready(Kernel& /*kernel*/) {}
  // Gives the vendor's status.
  virtual int start(const Kernel& kernel, const Launch& launch, void** arguments);

 private:
  std::shared_ptr<void> capture(const std::function<void()>& work);
  void refuse_in_record(std::string_view what) const;
  std::shared_ptr<Kernel> load_kernel(std::string binary, const std::string& entry);

  ModuleApi api_;
  FoundDevice device_;
  std::shared_ptr<void> stream_;
  std::shared_ptr<void> transfer_stream_;
  std::shared_ptr<void> order_event_;
  Staging writes_;
  Staging loads_;
  HostBuffers host_buffers_{api_};
  int64_t allocated_bytes_ = 0;
  bool launches_only_ = false;
  // Whether there are transfers that the stream of kernels, and the host, have not waited for.
  bool stream_is_behind_ = false;
  bool host_is_behind_ = false;
};

// Asks for each of `count()` devices, and keeps the last Error as the problem.
Survey survey_devices(bool hardware_seen, const std::function<int()>& count,
                      const std::function<DeviceInfo(int)>& describe);

}  // namespace temper::gpu
