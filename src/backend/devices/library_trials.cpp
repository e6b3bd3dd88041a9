#include "backend/devices/library_trials.h"

#include "backend/check/case_tensors.h"
#include "backend/devices/library_gpu.h"
#include "base/log.h"
#include "base/version.h"

namespace temper {

bool LibraryTrials::has_failed(const gpu::Library& library, const ops::Op& op) const {
  const auto found = trials_.find({&library, ops::name_of(op)});
  return found != trials_.end() && found->second.fault;
}

void LibraryTrials::add_op(const std::shared_ptr<gpu::Library>& library, ops::Op op,
                           std::vector<gpu::KernelSpec> kernels) {
  Trial& trial = trials_[{library.get(), ops::name_of(op)}];
  trial.library = library;
  for (const OpCase& each : library_cases_like(op)) trial.due |= trial.cases.emplace(each.name, each).second;

  KernelsAndShapes key;
  key.first = std::move(kernels);
  for (const ops::Operand& operand : ops::operands_of(op)) {
    Tensor& tensor = *operand.tensor;
    key.second.insert(key.second.end(), {tensor.rows, tensor.cols, tensor.stride});
    tensor.buffer.reset();  // or its place in the workspace would stay taken
  }
  trial.ops.emplace(std::move(key), std::move(op));
}

std::vector<ops::Op> LibraryTrials::run_checks() {
  std::vector<std::pair<std::string_view, Trial*>> trusted;
  for (auto& [key, trial] : trials_) {
    if (!trial.fault) trusted.emplace_back(key.second, &trial);
  }
  // First, so that a library can build what the cases need beside the rest.
  for (const auto& [op, trial] : trusted) {
    if (trial->due) dry_run_cases(*trial);
  }
  for (const auto& [op, trial] : trusted) {
    for (const gpu::Library::Failure& failure : trial->library->prepare()) {
      const auto found = trials_.find({trial->library.get(), failure.op});
      if (found != trials_.end()) found->second.fault = failure.reason;
    }
  }

  std::vector<ops::Op> displaced;
  for (const auto& [op, trial] : trusted) {
    if (trial->due && !trial->fault) find_fault(*trial);
    trial->due = false;
    if (!trial->fault) continue;
    warn(
        "{} failed its self-check with {} ({}), so it runs on the portable kernels, which is slower; another "
        "version of the library may pass, and `temper doctor` makes a report",
        op, trial->library->name(), trial->fault->substr(0, trial->fault->find('\n')));
    for (const auto& [shapes, each] : trial->ops) displaced.push_back(each);
  }
  return displaced;
}

std::string LibraryTrials::identity_of(const Trial& trial) const {
  return trial.library->name() + gpu_->driver->info().name + gpu_->driver->compiler() + version();
}

void LibraryTrials::dry_run_cases(Trial& trial) {
  gpu::GpuBackend bench(gpu_, {});
  for (const auto& [name, each] : trial.cases) {
    if (trial.taken.contains(name)) continue;
    CaseTensors tensors(bench, check_.cpu(), 0);
    const ops::Op op = each.make(tensors);
    if (!trial.library->takes(op)) continue;
    trial.taken.emplace(name, each);
    if (SelfCheck::is_open(identity_of(trial), each)) trial.library->dry_run(op);
  }
}

void LibraryTrials::find_fault(Trial& trial) {
  LibraryGpu bench(gpu_, {}, {{trial.library}, {}});
  trial.fault = trial.taken.empty() ? "it takes none of the cases"
                                    : check_.find_fault(identity_of(trial), trial.taken, bench);
}

}  // namespace temper
