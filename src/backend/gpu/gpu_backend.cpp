#include "backend/gpu/gpu_backend.h"

#include <algorithm>

#include "backend/gpu/launchers/launcher.h"
#include "base/error.h"
#include "base/integers.h"
#include "base/log.h"

namespace temper::gpu {
namespace {

// Kernels move rows 16 bytes at a time.
void check_layout(ops::Op op) {
  for (const ops::Operand& operand : ops::operands_of(op)) {
    const Tensor& tensor = *operand.tensor;
    if (tensor.offset % 16 != 0 || (!is_quantized(tensor.type) && tensor.stride % kRowAlignment != 0)) {
      fail("{}: on a GPU, rows must start on multiples of 16 bytes, but {} {} has offset {} and stride {}",
           ops::name_of(op), operand.name, tensor.describe(), tensor.offset, tensor.stride);
    }
  }
}

bool is_waiting(const BuiltKernel& kernel) { return !kernel.handle && kernel.diagnostics.empty(); }

}  // namespace

// With a `list`, it adds the kernels to that instead of launching them.
class GpuBackend::BackendQueue final : public Queue {
 public:
  BackendQueue(GpuBackend& backend, bool plain_tiles, std::vector<KernelSpec>* list = nullptr)
      : backend_(backend), plain_tiles_(plain_tiles), list_(list) {}

  const Chip& chip() const override { return backend_.gpu_->chip; }
  std::shared_ptr<Gpu> gpu() const override { return backend_.measuring() ? nullptr : backend_.gpu_; }
  bool plain_tiles() const override { return plain_tiles_; }
  Tensor scratch(DType type, int64_t rows, int64_t cols) override {
    return backend_.scratch(type, rows, cols);
  }

 private:
  void submit(Dispatch dispatch, std::span<const std::byte> params,
              std::initializer_list<Argument> arguments) override {
    KernelSpec& spec = dispatch.kernel;
    std::vector<BufferView> buffers;
    for (const Argument& argument : arguments) {
      spec.buffers.push_back({argument.tensor->type, argument.written});
      buffers.push_back({argument.tensor->buffer.get(), argument.tensor->offset});
    }
    spec.plain_tiles = plain_tiles_ && uses_tiles(spec.file);
    if (list_ != nullptr) return list_->push_back(std::move(spec));

    if (backend_.measuring()) return;
    const BuiltKernel& kernel = backend_.gpu_->kernels[spec];
    if (backend_.rehearsing()) return;
    TEMPER_ASSERT(!is_waiting(kernel));
    if (!kernel.handle) fail("cannot build the kernel {}: {}", describe(spec), kernel.diagnostics);
    if (dispatch.grid.x == 0) return;
    backend_.gpu_->driver->launch(kernel.handle.get(),
                                  {dispatch.grid, spec.threads, params, buffers, dispatch.operations});
  }

  GpuBackend& backend_;
  bool plain_tiles_;
  std::vector<KernelSpec>* list_;
};

std::string GpuBackend::details() const {
  const Chip& chip = gpu_->chip;
  return fmt::format("{}, {} compute units, {} lanes, {} of group memory, {} tiles, {}", chip.target,
                     chip.compute_units, chip.wave, format_bytes(chip.group_memory),
                     plain_tiles_ ? "plain" : "matrix", gpu_->driver->compiler());
}

void GpuBackend::launch_kernels(const ops::Op& op, bool plain_tiles) {
  check_layout(op);
  BackendQueue queue(*this, plain_tiles);
  launch(queue, op);
}

std::vector<KernelSpec> GpuBackend::kernels_of(const ops::Op& op) {
  std::vector<KernelSpec> kernels;
  BackendQueue queue(*this, plain_tiles_, &kernels);
  launch(queue, op);
  return kernels;
}

void GpuBackend::finish_preparing() {
  std::vector<BuiltKernel*> waiting;
  std::vector<KernelText> texts;
  for (auto& [spec, kernel] : gpu_->kernels) {
    if (!is_waiting(kernel)) continue;
    waiting.push_back(&kernel);
    texts.push_back(gpu_->text_of(spec));
  }
  if (texts.empty()) return;
  std::vector<BuiltKernel> built = gpu_->driver->build(texts);
  for (size_t i = 0; i < built.size(); ++i) {
    if (is_waiting(built[i])) built[i].diagnostics = "the compiler gave no reason";
    *waiting[i] = std::move(built[i]);
  }
}

std::shared_ptr<void> GpuBackend::allocate_buffer(int64_t bytes) {
  std::shared_ptr<void> buffer = gpu_->driver->allocate(bytes);
  gpu_->held_bytes += bytes;
  gpu_->peak_bytes = std::max(gpu_->peak_bytes, gpu_->held_bytes);
  // The workspace goes after this class's members, so each buffer keeps the driver alive.
  return {buffer.get(), [gpu = gpu_, buffer, bytes](void*) mutable {
            buffer.reset();
            gpu->held_bytes -= bytes;
          }};
}

void GpuBackend::write_bytes(void* buffer, int64_t offset, const void* from, int64_t bytes) {
  gpu_->driver->write({buffer, offset}, from, bytes);
}

void GpuBackend::read_bytes(void* buffer, int64_t offset, void* to, int64_t bytes) {
  gpu_->driver->read({buffer, offset}, to, bytes);
}

std::shared_ptr<Gpu> share(std::unique_ptr<Driver> driver, const GpuOptions& options) {
  auto gpu = std::make_shared<Gpu>();
  gpu->driver = std::move(driver);
  gpu->chip = gpu->driver->chip();
  if (options.apple_shapes) {
    gpu->chip.family = Family::kApple;
    gpu->chip.group_memory = 32 * kKiB;
  }
  return gpu;
}

}  // namespace temper::gpu
