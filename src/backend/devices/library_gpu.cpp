#include "backend/devices/library_gpu.h"

#include <algorithm>

#include "base/integers.h"
#include "base/log.h"

namespace temper {

std::string LibraryGpu::details() const {
  std::string text = GpuBackend::details();
  for (const auto& library : libraries_.found) text += ", " + library->name();
  return text;
}

bool LibraryGpu::has_matmul_library() const {
  const Tensor square{.type = activation_type(), .rows = 1024, .cols = 1024, .stride = 1024};
  return std::any_of(libraries_.found.begin(), libraries_.found.end(), [&](const auto& library) {
    return library->takes(ops::Matmul{.a = square, .b = square, .out = square});
  });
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
