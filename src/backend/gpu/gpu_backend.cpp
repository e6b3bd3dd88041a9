#include "backend/gpu/gpu_backend.h"

#include <algorithm>
#include <map>

#include "backend/gpu/launchers/launcher.h"
#include "base/error.h"

namespace temper::gpu {
namespace {

// Kernels move rows 16 bytes at a time.
void check_layout(ops::Op op) {
  for (const ops::Operand& operand : ops::operands_of(op)) {
    const Tensor& tensor = *operand.tensor;
    if (tensor.offset % 16 != 0 || tensor.stride % kRowAlignment != 0) {
      fail("{}: on a GPU, rows must start on multiples of 16 bytes, but {} {} has offset {} and stride {}",
           ops::name_of(op), operand.name, tensor.describe(), tensor.offset, tensor.stride);
    }
  }
}

class GpuBackend final : public Backend, private Queue {
 public:
  GpuBackend(std::unique_ptr<Driver> driver, const GpuOptions& options)
      : driver_(std::move(driver)), plain_tiles_(options.plain_tiles || !driver_->chip().matrix_unit) {}

  const DeviceInfo& info() const override { return driver_->info(); }
  DType activation_type() const override { return DType::kBF16; }
  int64_t available_bytes() const override { return driver_->available_bytes(); }
  int64_t peak_bytes() const override { return usage_->peak; }
  void wait() override { driver_->wait(); }

 private:
  struct Usage {
    int64_t held = 0;
    int64_t peak = 0;
  };

  std::shared_ptr<void> allocate_buffer(int64_t bytes) override {
    std::shared_ptr<void> buffer = driver_->allocate(bytes);
    usage_->held += bytes;
    usage_->peak = std::max(usage_->peak, usage_->held);
    // The workspace goes after this class's members, so each buffer keeps the driver alive.
    return {buffer.get(), [driver = driver_, usage = usage_, buffer, bytes](void*) mutable {
              buffer.reset();
              usage->held -= bytes;
            }};
  }

  int64_t max_buffer_bytes() const override { return driver_->max_buffer_bytes(); }

  void write_bytes(void* buffer, int64_t offset, const void* from, int64_t bytes) override {
    driver_->write({buffer, offset}, from, bytes);
  }

  void read_bytes(void* buffer, int64_t offset, void* to, int64_t bytes) override {
    driver_->read({buffer, offset}, to, bytes);
  }

  void execute(const ops::Op& op) override {
    check_layout(op);
    gpu::launch(*this, op);
  }

  void finish_preparing() override {
    std::vector<decltype(kernels_)::value_type*> wanted;
    std::vector<KernelText> texts;
    for (auto& entry : kernels_) {
      if (entry.second) continue;
      wanted.push_back(&entry);
      texts.push_back(kernel_text(entry.first, chip(), driver_->prelude()));
    }
    const std::vector<BuiltKernel> built = driver_->build(texts);
    for (size_t i = 0; i < built.size(); ++i) {
      if (!built[i].handle)
        fail("cannot build the kernel {}: {}", describe(wanted[i]->first), built[i].diagnostics);
      wanted[i]->second = built[i].handle;
    }
  }

  const Chip& chip() const override { return driver_->chip(); }
  bool plain_tiles() const override { return plain_tiles_; }
  Tensor scratch(DType type, int64_t rows, int64_t cols) override {
    return Backend::scratch(type, rows, cols);
  }

  void submit(Dispatch dispatch, std::span<const std::byte> params,
              std::initializer_list<Argument> arguments) override {
    std::vector<BufferView> buffers;
    for (const Argument& argument : arguments) {
      dispatch.kernel.buffers.push_back({argument.tensor->type, argument.written});
      buffers.push_back({argument.tensor->buffer.get(), argument.tensor->offset});
    }
    dispatch.kernel.plain_tiles = plain_tiles_ && uses_tiles(dispatch.kernel.file);
    const std::shared_ptr<void>& kernel = kernels_[dispatch.kernel];
    if (rehearsing() || dispatch.grid.x == 0) return;
    const bool was_rehearsed = kernel != nullptr;
    TEMPER_ASSERT(was_rehearsed);
    driver_->launch(kernel.get(),
                    {dispatch.grid, dispatch.kernel.threads, params, buffers, dispatch.operations});
  }

  std::shared_ptr<Driver> driver_;
  std::shared_ptr<Usage> usage_ = std::make_shared<Usage>();
  bool plain_tiles_;
  std::map<KernelSpec, std::shared_ptr<void>> kernels_;  // null until built
};

}  // namespace

std::unique_ptr<Backend> open_gpu(std::unique_ptr<Driver> driver, const GpuOptions& options) {
  return std::make_unique<GpuBackend>(std::move(driver), options);
}

}  // namespace temper::gpu
