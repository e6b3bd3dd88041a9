#pragma once

#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "backend/devices/self_check.h"
#include "backend/gpu/gpu_backend.h"
#include "backend/gpu/library.h"

namespace temper {

// Decides, for each library and kind of op, whether the library is to be trusted with it.
class LibraryTrials {
 public:
  LibraryTrials(std::shared_ptr<gpu::Gpu> gpu, SelfCheck& check) : gpu_(std::move(gpu)), check_(check) {}

  bool has_failed(const gpu::Library& library, const ops::Op& op) const;
  // For an op that the library has seen in a dry run, and that would otherwise launch `kernels`.
  void add_op(const std::shared_ptr<gpu::Library>& library, ops::Op op, std::vector<gpu::KernelSpec> kernels);
  // Prepares the libraries, checks them and warns of each failure. Returns the added ops that the portable
  // kernels must now be ready for, without their memory.
  std::vector<ops::Op> run_checks();

 private:
  using KernelsAndShapes = std::pair<std::vector<gpu::KernelSpec>, std::vector<int64_t>>;

  struct Trial {
    std::shared_ptr<gpu::Library> library;
    std::map<KernelsAndShapes, ops::Op> ops;
    SelfCheck::Cases cases;
    SelfCheck::Cases taken;  // those of the cases that the library takes
    bool due = false;        // some cases have not been tried
    SelfCheck::Fault fault;
  };

  std::string identity_of(const Trial& trial) const;
  void dry_run_cases(Trial& trial);
  void find_fault(Trial& trial);

  std::shared_ptr<gpu::Gpu> gpu_;
  SelfCheck& check_;
  std::map<std::pair<const gpu::Library*, std::string_view>, Trial> trials_;
};

}  // namespace temper
