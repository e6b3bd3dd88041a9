#pragma once

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "backend/backend.h"
#include "backend/gpu/compile/kernel_text.h"
#include "backend/gpu/driver.h"
#include "system/thread_pool.h"

namespace temper::gpu {

// Kernels and libraries move rows 16 bytes at a time.
inline bool has_aligned_rows(const Tensor& tensor) {
  return tensor.offset % 16 == 0 && (is_quantized(tensor.type) || tensor.stride % kRowAlignment == 0);
}

// An open device, with what has been allocated and built on it. Several backends may share one.
struct Gpu {
  std::unique_ptr<Driver> driver;
  Chip chip;  // what kernels are shaped for: the driver's, unless the options hold it to Apple's limits
  std::map<std::string, int> choices;         // the tuner's, by name
  std::map<KernelSpec, BuiltKernel> kernels;  // empty values are wanted, but not yet built
  int64_t held_bytes = 0;
  int64_t peak_bytes = 0;

  KernelText text_of(const KernelSpec& spec) const { return kernel_text(spec, chip, driver->prelude()); }
  void build(const std::vector<KernelSpec>& specs);  // in parallel, into `kernels`
};

struct GpuOptions {
  bool plain_tiles = false;  // even where the chip has a matrix unit
  bool portable = false;     // only what every vendor has: no replay and no warpgroups
  // Apple's block shapes and 32 KB of group memory, to measure them on another chip.
  bool apple_shapes = false;
  std::optional<size_t> shape{};  // to take wherever a kernel has several, with no timing
};

// The portable kernels on any vendor's driver. An op whose kernel could not be built throws when it is run.
class GpuBackend : public Backend {
 public:
  GpuBackend(std::shared_ptr<Gpu> gpu, const GpuOptions& options)
      : gpu_(std::move(gpu)),
        plain_tiles_(options.plain_tiles || !gpu_->driver->chip().matrix_unit),
        shape_(options.shape),
        can_replay_(!options.portable && gpu_->driver->can_record()) {}

  const DeviceInfo& info() const override { return gpu_->driver->info(); }
  std::string details() const override;
  DType activation_type() const override { return DType::kBF16; }
  int64_t available_bytes() const override { return gpu_->driver->available_bytes(); }
  int64_t free_bytes() const override { return gpu_->driver->free_bytes(); }
  int64_t peak_bytes() const override { return gpu_->peak_bytes; }
  void wait() override { gpu_->driver->wait(); }
  Timing time(const std::function<void()>& work) override { return gpu_->driver->time(work); }

  bool has_fp8() const override { return gpu_->chip.fp8_tiles; }

  void write_rows(const Tensor& to, const RowMaker& make) override;

  bool can_read_host() const override { return gpu_->driver->can_map_host(); }
  Tensor readable_view(const Tensor& on_host) override;

  bool can_replay() const override { return can_replay_; }
  void replay(const std::string& key, const std::function<void()>& work) override;
  void forget_replays() override { records_.clear(); }

  Driver& driver() const { return *gpu_->driver; }

  // The portable kernels that `op` launches. Unless `tuned`, block shapes are the default ones, and nothing
  // is timed. It takes the same scratch.
  std::vector<KernelSpec> kernels_of(const ops::Op& op, bool tuned = true, std::optional<size_t> shape = {});

 protected:
  const std::shared_ptr<Gpu>& gpu() const { return gpu_; }
  bool plain_tiles() const { return plain_tiles_; }

  void execute(const ops::Op& op) override { launch_kernels(op, plain_tiles_, shape_); }
  void finish_preparing() override;

  // In a dry run, this only asks for the kernels to be built.
  void launch_kernels(const ops::Op& op, bool plain_tiles, std::optional<size_t> shape);

 private:
  struct Record {
    std::string key;
    std::function<void()> launch;  // empty until the key comes again
    bool failed = false;
  };

  std::shared_ptr<void> allocate_buffer(int64_t bytes) override;
  int64_t max_buffer_bytes() const override { return gpu_->driver->max_buffer_bytes(); }
  void write_bytes(void* buffer, int64_t offset, const void* from, int64_t bytes) override {
    gpu_->driver->write({buffer, offset}, from, bytes);
  }
  void read_bytes(void* buffer, int64_t offset, void* to, int64_t bytes) override {
    gpu_->driver->read({buffer, offset}, to, bytes);
  }
  void store_weight(const Tensor& to, const HostTensor& matrix) override;
  void restore_weight(const Tensor& from, void* bytes) override;
  std::shared_ptr<void> allocate_host_buffer(int64_t bytes) override;
  void transfer(const Tensor& from, const Tensor& to) override;
  void join_transfers() override { gpu_->driver->finish_transfers(); }
  void wait_for_transfers() override { gpu_->driver->wait_for_transfers(); }

  void on_loaders(int64_t count, const std::function<void(int64_t)>& work);

  std::shared_ptr<Gpu> gpu_;
  bool plain_tiles_;
  std::optional<size_t> shape_;
  bool can_replay_;
  bool in_replay_ = false;
  bool warned_of_replay_ = false;
  std::list<Record> records_;               // the most recently used first
  std::optional<cpu::ThreadPool> loaders_;  // started by the first weight or large write_rows()
};

std::shared_ptr<Gpu> share(std::unique_ptr<Driver> driver, const GpuOptions& options = {});

}  // namespace temper::gpu
