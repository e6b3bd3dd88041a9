#pragma once

#include <memory>
#include <utility>

#include "backend/gpu/gpu_backend.h"
#include "backend/gpu/library.h"

namespace temper {

// A GPU that gives each op to the first of a vendor's libraries that takes it, and the rest to the portable
// kernels. It has no fallback: an op that its library could not prepare throws when it is run.
class LibraryGpu : public gpu::GpuBackend {
 public:
  LibraryGpu(std::shared_ptr<gpu::Gpu> gpu, const gpu::GpuOptions& options, gpu::Libraries libraries)
      : GpuBackend(std::move(gpu), options), libraries_(std::move(libraries)) {}

  std::string details() const override;
  bool has_matmul_library() const override;
  bool has_attention_library(int64_t head_size) const override;

 protected:
  void execute(const ops::Op& op) override;
  void finish_preparing() override;

  // Null if no library takes the op. A dry run warns once of each missing library that would have.
  std::shared_ptr<gpu::Library> library_for(const ops::Op& op);
  void execute_on(gpu::Library& library, const ops::Op& op);

 private:
  gpu::Libraries libraries_;
};

}  // namespace temper
