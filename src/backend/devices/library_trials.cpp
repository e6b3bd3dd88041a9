#include "backend/devices/library_trials.h"

#include "backend/check/case_kinds.h"
#include "backend/devices/library_gpu.h"
#include "base/log.h"
#include "base/version.h"

namespace temper {
namespace {

// Those of cases_like always have an extra product, for which a library may decline them.
void add_plain_product(std::vector<OpCase>& all, const ops::Matmul& op) {
  const bool f32 = op.out.type == DType::kF32;
  const bool addend = static_cast<bool>(op.addend);
  cases::add(all,
             fmt::format("matmul/plain_{}_{}_{}_{}", static_cast<int>(op.layout), op.accumulate, f32, addend),
             cases::MatmulCase{.layout = op.layout,
                               .mnk = {140, 270, 600},
                               .scale = 0.5F,
                               .accumulate = op.accumulate,
                               .f32 = f32,
                               .addend = addend});
}

// Libraries have other kernels where no heads are grouped, where all segments are full, and for a single long
// segment with no mask.
void add_attention_forms(std::vector<OpCase>& all, const ops::Attention& op, bool backward) {
  if (!op.segments) return;
  const int64_t kv_heads = op.heads() == op.kv_heads() ? 2 : 1;
  const auto add = [&](std::string_view kind, std::vector<int32_t> lengths, int64_t longest = 128) {
    cases::add(
        all,
        fmt::format("attention{}/{}_{}_{}{}", backward ? "_backward" : "", op.head_size, kv_heads, kind,
                    op.causal ? "" : "_non_causal"),
        cases::SegmentsCase{std::move(lengths), 2, kv_heads, op.head_size, longest, backward, 0, op.causal});
  };
  if (!op.causal && op.segments.cols == 2) add("single", {140}, 2048);
  if (kv_heads == 2) add("ungrouped", {33, 70, 0});
  if (op.q.rows == (op.segments.cols - 1) * op.longest) add("full", {128, 128});
}

std::vector<OpCase> cases_for(const ops::Op& op) {
  std::vector<OpCase> all = cases_like(op);
  if (const auto* product = std::get_if<ops::Matmul>(&op)) add_plain_product(all, *product);
  if (const auto* forward = std::get_if<ops::Attention>(&op)) add_attention_forms(all, *forward, false);
  if (const auto* backward = std::get_if<ops::AttentionBackward>(&op))
    add_attention_forms(all, backward->forward, true);
  return all;
}

}  // namespace

bool LibraryTrials::has_failed(const gpu::Library& library, const ops::Op& op) const {
  const auto found = trials_.find({&library, ops::name_of(op)});
  return found != trials_.end() && found->second.fault;
}

void LibraryTrials::add_op(const std::shared_ptr<gpu::Library>& library, ops::Op op,
                           std::vector<gpu::KernelSpec> kernels) {
  Trial& trial = trials_[{library.get(), ops::name_of(op)}];
  trial.library = library;
  for (const OpCase& each : cases_for(op)) trial.due |= trial.cases.emplace(each.name, each).second;

  RunShape outline;
  outline.first = std::move(kernels);
  for (const ops::Operand& operand : ops::operands_of(op)) {
    Tensor& tensor = *operand.tensor;
    outline.second.insert(outline.second.end(), {tensor.rows, tensor.cols, tensor.stride});
    tensor.buffer.reset();  // or its place in the workspace would stay taken
  }
  trial.ops.emplace(std::move(outline), std::move(op));
}

std::vector<ops::Op> LibraryTrials::hold() {
  std::vector<std::pair<std::string_view, Trial*>> standing;
  for (auto& [key, trial] : trials_) {
    if (!trial.fault) standing.emplace_back(key.second, &trial);
  }
  // First, so that a library can build what the cases need beside the rest.
  for (const auto& [op, trial] : standing) {
    if (trial->due) dry_run_cases(*trial);
  }
  for (const auto& [op, trial] : standing) {
    for (const gpu::Library::Failure& failure : trial->library->prepare()) {
      const auto found = trials_.find({trial->library.get(), failure.op});
      if (found != trials_.end()) found->second.fault = failure.reason;
    }
  }

  std::vector<ops::Op> displaced;
  for (const auto& [op, trial] : standing) {
    if (trial->due && !trial->fault) find_fault(*trial);
    trial->due = false;
    if (!trial->fault) continue;
    warn(
        "{} failed its self-check with {} ({}), so it runs on the portable kernels, which is slower; another "
        "version of the library may pass, and `temper doctor` makes a report",
        op, trial->library->name(), trial->fault->substr(0, trial->fault->find('\n')));
    for (const auto& [outline, each] : trial->ops) displaced.push_back(each);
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
