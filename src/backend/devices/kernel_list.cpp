#include "backend/devices/kernel_list.h"

#include <cstdlib>
#include <cstring>

#include "backend/check/op_table.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/gpu/gpu_backend.h"
#include "backend/gpu/launchers/launcher.h"

namespace temper {
namespace {

// Has host memory, and keeps the texts that it is asked to build.
class RecordingDriver final : public gpu::Driver {
 public:
  RecordingDriver(gpu::Chip chip, gpu::Prelude prelude, std::vector<gpu::KernelText>& texts)
      : chip_(std::move(chip)), prelude_(prelude), texts_(texts) {}

  const DeviceInfo& info() const override { return info_; }
  const gpu::Chip& chip() const override { return chip_; }
  gpu::Prelude prelude() const override { return prelude_; }
  std::string compiler() const override { return "none"; }
  int64_t available_bytes() const override { return INT64_MAX; }
  std::shared_ptr<void> allocate(int64_t bytes) override { return {std::calloc(bytes, 1), std::free}; }

  void write(gpu::BufferView to, const void* from, int64_t bytes) override {
    std::memcpy(static_cast<char*>(to.buffer) + to.offset, from, bytes);
  }

  void read(gpu::BufferView from, void* to, int64_t bytes) override {
    std::memcpy(to, static_cast<char*>(from.buffer) + from.offset, bytes);
  }

  std::vector<gpu::BuiltKernel> build(std::span<const gpu::KernelText> texts) override {
    texts_.insert(texts_.end(), texts.begin(), texts.end());
    return std::vector<gpu::BuiltKernel>(texts.size(), {std::make_shared<int>(), ""});
  }

  void launch(void* /*kernel*/, const gpu::Launch& /*launch*/) override {}
  void wait() override {}

 private:
  DeviceInfo info_;
  gpu::Chip chip_;
  gpu::Prelude prelude_;
  std::vector<gpu::KernelText>& texts_;
};

// The shapes that only the tuner picks: the product's with a dense weight in two layouts and a 4-bit one in
// the third, attention's at head size 128, and decoding's for a 4-bit weight.
void add_tuned_shapes(const gpu::Chip& chip, const gpu::Prelude& prelude,
                      std::vector<gpu::KernelText>& texts) {
  gpu::Queue queue{chip,
                   [&](const gpu::Dispatch& dispatch, auto...) {
                     if (dispatch.grid.x > 0)
                       texts.push_back(gpu::kernel_text(dispatch.kernel, chip, prelude));
                   },
                   !chip.matrix_unit};
  const Tensor dense = queue.scratch(DType::kBF16, 256, 256), nf4 = queue.scratch(DType::kNF4, 256, 256);
  const Tensor floats = queue.scratch(DType::kF32, 256, 256), keys = queue.scratch(DType::kI32, 1, 256);
  const ops::Attention forward{.q = dense,
                               .k = dense,
                               .v = dense,
                               .key_begin = keys,
                               .key_end = keys,
                               .out = dense,
                               .log_sum_exp = floats,
                               .head_size = 128};
  for (const size_t shape : {1, 2}) {
    queue.shape = shape;
    launch(queue, ops::Matmul{.layout = ops::Layout::kNT, .a = dense, .b = dense, .out = dense});
    launch(queue, ops::Matmul{.layout = ops::Layout::kNN, .a = dense, .b = nf4, .out = dense});
    launch(queue, ops::Matmul{.layout = ops::Layout::kTN, .a = dense, .b = dense, .out = floats});
    launch(queue, forward);
    launch(queue, ops::AttentionBackward{forward, dense, dense, dense, dense});
    for (const int64_t rows : {1, 4}) {
      const Tensor few = dense.slice_rows(0, rows);
      launch(queue, ops::Project{.x = few, .weights = {nf4}, .out = few});
    }
  }
}

}  // namespace

std::vector<gpu::KernelText> kernels_of_table(const gpu::Chip& chip, const gpu::Prelude& prelude) {
  std::vector<gpu::KernelText> texts;
  gpu::GpuBackend backend(gpu::share(std::make_unique<RecordingDriver>(chip, prelude, texts)), {});
  const auto cpu = open_cpu();
  prepare_cases(op_cases(), backend, *cpu);
  add_tuned_shapes(chip, prelude, texts);
  return texts;
}

}  // namespace temper
