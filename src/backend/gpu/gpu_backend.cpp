#include "backend/gpu/gpu_backend.h"

#include <algorithm>
#include <cfenv>
#include <cstring>
#include <utility>

#include "backend/gpu/gguf_planes.h"
#include "backend/gpu/launchers/launcher.h"
#include "base/error.h"
#include "base/integers.h"
#include "base/log.h"
#include "base/scope_exit.h"
#include "system/cores.h"

namespace temper::gpu {
namespace {

constexpr size_t kMaxRecords = 64;
// More threads than this only compete for the memory's bandwidth.
constexpr int kMaxLoaders = 16;
constexpr int64_t kBytesPerLoader = kMiB;

void check_layout(const ops::Op& op) {
  for (const ops::Operand& operand : ops::operands_of(const_cast<ops::Op&>(op))) {  // only read
    const Tensor& tensor = *operand.tensor;
    if (!has_aligned_rows(tensor)) {
      fail("{}: on a GPU, rows must start on multiples of 16 bytes, but {} {} has offset {} and stride {}",
           ops::name_of(op), operand.name, tensor.describe(), tensor.offset, tensor.stride);
    }
  }
}

bool is_waiting(const BuiltKernel& kernel) { return !kernel.handle && kernel.diagnostics.empty(); }

// The bytes from `first` on of `matrix` as `like` lays it out, with zeros between the rows.
void lay_out(const HostTensor& matrix, const Tensor& like, int64_t first, std::span<char> part) {
  const char* source = static_cast<const char*>(matrix.data);
  if (is_gguf_type(like.type)) return blocks_to_planes(like.type, matrix.count(), source, first, part);
  if (is_quantized(like.type)) {
    std::memcpy(part.data(), source + first, part.size());
    return;
  }
  const int64_t size = size_of(like.type);
  const int64_t end = (first + std::ssize(part)) / size;
  for (int64_t at = first / size; at < end;) {
    const int64_t row = at / like.stride;
    const int64_t col = at % like.stride;
    const int64_t count = std::min(end - at, (col < like.cols ? like.cols : like.stride) - col);
    char* to = &part[at * size - first];
    if (col < like.cols) {
      convert(matrix.type, source + (row * like.cols + col) * size_of(matrix.type), like.type, to, count);
    } else {
      std::memset(to, 0, count * size);
    }
    at += count;
  }
}

}  // namespace

std::string GpuBackend::details() const {
  const Chip& chip = gpu_->chip;
  return fmt::format("{}, {} compute units, {} lanes, {} of group memory, {} tiles, {}", chip.target,
                     chip.compute_units, chip.wave, format_bytes(chip.group_memory),
                     plain_tiles_        ? "plain"
                     : chip.tensor_tiles ? "neural accelerator"
                                         : "matrix",
                     gpu_->driver->compiler());
}

void GpuBackend::launch_kernels(const ops::Op& op, bool plain_tiles, std::optional<size_t> shape) {
  check_layout(op);
  const auto submit = [this](const Dispatch& dispatch, std::span<const std::byte> params,
                             std::initializer_list<Argument> arguments) {
    if (counting_only()) return;
    const KernelSpec& spec = dispatch.kernel;
    const BuiltKernel& kernel = gpu_->kernels[spec];
    if (in_dry_run()) return;
    TEMPER_ASSERT(!is_waiting(kernel));
    if (!kernel.handle) fail("cannot build the kernel {}: {}", describe(spec), kernel.diagnostics);
    if (dispatch.grid.x == 0) return;
    std::vector<BufferView> buffers;
    buffers.reserve(arguments.size());
    for (const auto& [tensor, written] : arguments) buffers.push_back(view_of(*tensor));
    gpu_->driver->launch(kernel.handle.get(),
                         {dispatch.grid, spec.threads, params, buffers, dispatch.operations});
  };
  Queue queue{gpu_->chip, submit, plain_tiles, this, counting_only() ? nullptr : gpu_.get(), shape};
  launch(queue, op);
}

std::vector<KernelSpec> GpuBackend::kernels_of(const ops::Op& op, bool tuned, std::optional<size_t> shape) {
  std::vector<KernelSpec> kernels;
  const auto note = [&](Dispatch dispatch, auto...) { kernels.push_back(std::move(dispatch.kernel)); };
  Queue queue{gpu_->chip, note, plain_tiles_, this, tuned ? gpu_.get() : nullptr, shape};
  launch(queue, op);
  return kernels;
}

void GpuBackend::replay(const std::string& key, const std::function<void()>& work) {
  if (!can_replay() || in_dry_run() || observed() || in_replay_) return work();
  in_replay_ = true;
  const ScopeExit done([this] { in_replay_ = false; });

  const auto found = std::ranges::find(records_, key, &Record::key);
  if (found == records_.end()) {
    // Libraries set themselves up in their first call, which cannot be recorded. Many keys never come again.
    work();
    records_.push_front({.key = key});
    if (records_.size() > kMaxRecords) records_.pop_back();
    return;
  }
  records_.splice(records_.begin(), records_, found);
  if (found->launch) return found->launch();
  if (found->failed) return work();
  try {
    found->launch = gpu_->driver->record(work);
  } catch (const Error& error) {
    work();  // throws again, unless recording was the trouble
    found->failed = true;
    if (!std::exchange(warned_of_replay_, true))
      warn("{} cannot replay its work, so small steps will be slower: {}", info().id, error.what());
    return;
  }
  found->launch();
}

void GpuBackend::finish_preparing() {
  loaders_.reset();
  gpu_->driver->finish_loading();
  std::vector<KernelSpec> waiting;
  for (const auto& [spec, kernel] : gpu_->kernels) {
    if (is_waiting(kernel)) waiting.push_back(spec);
  }
  gpu_->build(waiting);
}

void Gpu::build(const std::vector<KernelSpec>& specs) {
  if (specs.empty()) return;
  std::vector<KernelText> texts(specs.size());
  std::ranges::transform(specs, texts.begin(), [&](const KernelSpec& spec) { return text_of(spec); });
  std::vector<BuiltKernel> built = driver->build(texts);
  for (size_t i = 0; i < built.size(); ++i) {
    if (is_waiting(built[i])) built[i].diagnostics = "the compiler gave no reason";
    kernels[specs[i]] = std::move(built[i]);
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

void GpuBackend::on_loaders(int64_t count, const std::function<void(int64_t)>& work) {
  if (!loaders_) loaders_.emplace(std::min(usable_cores(), kMaxLoaders));
  loaders_->for_each(count, [&](int64_t index, int) {
    std::fesetenv(FE_DFL_ENV);  // the pool would take f16's subnormal numbers for zero
    work(index);
  });
}

void GpuBackend::store_weight(const Tensor& to, const HostTensor& matrix) {
  const Fill fill = [&](int64_t first, std::span<char> part) {
    on_loaders(ceil_div(std::ssize(part), kBytesPerLoader), [&](int64_t index) {
      const int64_t start = index * kBytesPerLoader;
      lay_out(matrix, to, first + start,
              part.subspan(start, std::min(kBytesPerLoader, std::ssize(part) - start)));
    });
  };
  if (!to.on_host) return gpu_->driver->load(view_of(to), to.extent(), fill);
  wait_for_transfers();
  fill(0, {host_address(to), static_cast<size_t>(to.extent())});
}

// Many rows are made in the driver's own memory, which saves a copy.
void GpuBackend::write_rows(const Tensor& to, const RowMaker& make) {
  if (in_dry_run() || to.extent() < kBytesPerLoader) return Backend::write_rows(to, make);
  const int64_t row_bytes = to.stride * size_of(to.type);
  gpu_->driver->load(view_of(to), to.extent(), [&](int64_t first, std::span<char> part) {
    const int64_t first_row = first / row_bytes, size = std::ssize(part);
    on_loaders(ceil_div(first + size, row_bytes) - first_row, [&](int64_t index) {
      const int64_t row = first_row + index, start = row * row_bytes - first;
      if (start >= 0 && start + row_bytes <= size) return make(row, &part[start]);
      std::vector<char> whole(row_bytes);
      make(row, whole.data());
      const int64_t begin = std::max<int64_t>(start, 0), end = std::min(start + row_bytes, size);
      std::copy_n(&whole[begin - start], end - begin, &part[begin]);
    });
  });
}

void GpuBackend::restore_weight(const Tensor& from, void* bytes) {
  if (!is_gguf_type(from.type)) return;
  const std::string planes(static_cast<const char*>(bytes), from.extent());
  planes_to_blocks(from.type, from.rows * from.cols, planes.data(), bytes);
}

std::shared_ptr<void> GpuBackend::allocate_host_buffer(int64_t bytes) {
  std::shared_ptr<void> buffer = gpu_->driver->allocate_on_host(bytes);
  return {buffer.get(), [gpu = gpu_, buffer](void*) mutable { buffer.reset(); }};
}

Tensor GpuBackend::readable_view(const Tensor& on_host) {
  Tensor view = on_host;
  view.on_host = false;
  if (!counting_only()) view.buffer = {on_host.buffer, gpu_->driver->map_host(on_host.buffer.get())};
  return view;
}

void GpuBackend::transfer(const Tensor& from, const Tensor& to) {
  const Tensor& device = from.on_host ? to : from;
  gpu_->driver->start_transfer(from.on_host ? Direction::kToDevice : Direction::kToHost, view_of(device),
                               host_address(from.on_host ? from : to), device.extent());
}

std::shared_ptr<Gpu> share(std::unique_ptr<Driver> driver, const GpuOptions& options) {
  auto gpu = std::make_shared<Gpu>();
  gpu->driver = std::move(driver);
  gpu->chip = gpu->driver->chip();
  if (options.portable || options.apple_shapes) gpu->chip.warpgroups = false;
  if (options.apple_shapes) {
    gpu->chip.family = Family::kApple;
    gpu->chip.group_memory = 32 * kKiB;
  }
  return gpu;
}

}  // namespace temper::gpu
