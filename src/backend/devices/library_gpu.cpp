#include "backend/devices/library_gpu.h"

#include <algorithm>

#include "base/integers.h"
#include "base/log.h"

namespace temper {
namespace {

const Tensor kSquare{.type = DType::kBF16, .rows = 1024, .cols = 1024, .stride = 1024};

bool any_takes(const gpu::Libraries& libraries, const ops::Op& op) {
  return std::ranges::any_of(libraries.found, [&](const auto& library) { return library->takes(op); });
}

}  // namespace

std::string LibraryGpu::details() const {
  std::string text = GpuBackend::details();
  for (const auto& library : libraries_.found) text += ", " + library->name();
  return text;
}

bool LibraryGpu::has_matmul_library() const {
  return any_takes(libraries_, ops::Matmul{.a = kSquare, .b = kSquare, .out = kSquare});
}

bool LibraryGpu::has_attention_library(int64_t head_size) const {
  return any_takes(libraries_, ops::Attention{.head_size = head_size, .segments = kSquare.slice_cols(0, 2)});
}

void LibraryGpu::execute(const ops::Op& op) {
  if (const auto library = library_for(op)) return execute_on(*library, op);
  GpuBackend::execute(op);
}

void LibraryGpu::finish_preparing() {
  GpuBackend::finish_preparing();
  for (const auto& library : libraries_.found) library->prepare();
}

std::shared_ptr<gpu::Library> LibraryGpu::library_for(const ops::Op& op) {
  for (const auto& library : libraries_.found) {
    if (!library->takes(op)) continue;
    // Misaligned operands go to the portable kernels, which refuse them by name.
    const std::vector<ops::Operand> operands = ops::operands_of(const_cast<ops::Op&>(op));  // only read
    if (std::ranges::all_of(operands, [](const auto& each) { return gpu::has_aligned_rows(*each.tensor); }))
      return library;
  }
  if (!in_dry_run()) return nullptr;
  std::erase_if(libraries_.missing, [&](const gpu::MissingLibrary& missing) {
    const bool missed = missing.would_take(op);
    if (missed) warn("{}", missing.message);
    return missed;
  });
  return nullptr;
}

void LibraryGpu::execute_on(gpu::Library& library, const ops::Op& op) {
  const Tensor workspace = scratch(DType::kF32, 1, ceil_div(library.workspace_bytes(op), 4));
  if (counting_only()) return;
  if (!in_dry_run()) return library.run(op, {workspace.buffer.get(), workspace.offset});
  library.dry_run(op);
}

}  // namespace temper
