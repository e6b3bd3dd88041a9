
#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "backend/check/case_tensors.h"
#include "backend/check/operand_values.h"
#include "backend/devices/library_contest.h"
#include "backend/devices/library_gpu.h"
#include "backend/devices/self_check.h"
#include "backend/gpu/compile/tuner.h"
#include "base/error.h"
#include "base/log.h"
#include "base/version.h"

namespace temper {
namespace {

using Kernels = std::vector<gpu::KernelSpec>;
using Fault = SelfCheck::Fault;

// Decides, for each library and kind of op, whether the library is to be trusted with it.
class LibraryTrials {
 public:
  LibraryTrials(std::shared_ptr<gpu::Gpu> gpu, SelfCheck& check) : gpu_(std::move(gpu)), check_(check) {}

  bool has_failed(const gpu::Library& library, const ops::Op& op) const {
    const auto found = trials_.find({&library, ops::name_of(op)});
    return found != trials_.end() && found->second.fault;
  }

  // For an op that the library has seen in a dry run, and that would otherwise launch `kernels`.
  void add_op(const std::shared_ptr<gpu::Library>& library, ops::Op op, Kernels kernels) {
    Trial& trial = trials_[{library.get(), ops::name_of(op)}];
    trial.library = library;
    for (const OpCase& each : library_cases_like(op))
      trial.due |= trial.cases.emplace(each.name, each).second;

    KernelsAndShapes key;
    key.first = std::move(kernels);
    for (const ops::Operand& operand : ops::operands_of(op)) {
      Tensor& tensor = *operand.tensor;
      key.second.insert(key.second.end(), {tensor.rows, tensor.cols, tensor.stride});
      tensor.buffer.reset();  // or its place in the workspace would stay taken
    }
    trial.ops.emplace(std::move(key), std::move(op));
  }

  // Prepares the libraries, checks them and warns of each failure. Returns the added ops that the portable
  // kernels must now be ready for, without their memory.
  std::vector<ops::Op> run_checks() {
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
          "{} failed its self-check with {} ({}), so it runs on the portable kernels, which is slower; "
          "another version of the library may pass, and `temper doctor` makes a report",
          op, trial->library->name(), trial->fault->substr(0, trial->fault->find('\n')));
      for (const auto& [shapes, each] : trial->ops) displaced.push_back(each);
    }
    return displaced;
  }

 private:
  using KernelsAndShapes = std::pair<Kernels, std::vector<int64_t>>;

  struct Trial {
    std::shared_ptr<gpu::Library> library;
    std::map<KernelsAndShapes, ops::Op> ops;
    SelfCheck::Cases cases;
    SelfCheck::Cases taken;  // those of the cases that the library takes
    bool due = false;        // some cases have not been tried
    Fault fault;
  };

  std::string identity_of(const Trial& trial) const {
    return trial.library->name() + gpu_->driver->info().name + gpu_->driver->compiler() + version();
  }

  void dry_run_cases(Trial& trial) {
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

  void find_fault(Trial& trial) {
    LibraryGpu bench(gpu_, {}, {{trial.library}, {}});
    trial.fault = trial.taken.empty() ? "it takes none of the cases"
                                      : check_.find_fault(identity_of(trial), trial.taken, bench);
  }

  std::shared_ptr<gpu::Gpu> gpu_;
  SelfCheck& check_;
  std::map<std::pair<const gpu::Library*, std::string_view>, Trial> trials_;
};

class CheckedGpu final : public LibraryGpu {
 public:
  CheckedGpu(std::shared_ptr<gpu::Gpu> device, const gpu::GpuOptions& gpu_options, gpu::Libraries libraries,
             DeviceOptions options)
      : LibraryGpu(std::move(device), gpu_options, std::move(libraries)), options_(std::move(options)) {}

  // An op on the CPU cannot be recorded.
  bool can_replay() const override { return !uses_cpu_ && LibraryGpu::can_replay(); }

 private:
  enum class Route { kAsPlanned, kOtherShape, kPlainTiles, kCpu };

  // Ops that launch the same kernels share one verdict and one route.
  struct Trial {
    const ops::OpInfo* op = nullptr;
    SelfCheck::Cases cases;
    bool due = false;                  // some cases have not been tried
    std::vector<size_t> other_shapes;  // that give other kernels
    Route route = Route::kAsPlanned;
    std::optional<size_t> shape;  // for kOtherShape
  };

  void execute(const ops::Op& op) override {
    const auto library = library_for(op);
    if (!library || library_trials_.has_failed(*library, op)) return execute_portably(op);
    try {
      execute_on(*library, op);
    } catch (const Error& refusal) {
      if (!library->may_refuse() || in_dry_run()) throw;
      if (!std::exchange(warned_of_refusal_, true))
        warn("{}, so the portable kernels take such ops", refusal.what());
      return execute_portably(op);
    }
    if (!in_dry_run()) return;
    if (library->may_refuse()) execute_portably(op);
    // The library may fail its check after the workspace has been sized, so the portable kernels' scratch
    // counts.
    Kernels kernels = kernels_of(op, /*tuned=*/false);
    if (!counting_only()) library_trials_.add_op(library, op, std::move(kernels));
  }

  void execute_portably(const ops::Op& op) {
    if (in_dry_run() && !counting_only()) add_op(op);
    if (in_dry_run() || warned_.empty()) return launch_kernels(op, plain_tiles(), {});
    const Trial& trial = trials_.at(kernels_of(op));
    if (trial.route == Route::kCpu) return run_elsewhere(op, *this, check_.cpu());
    launch_kernels(op, plain_tiles() || trial.route == Route::kPlainTiles, trial.shape);
  }

  void add_op(const ops::Op& op) {
    const auto [place, is_new] = trials_.try_emplace(kernels_of(op));
    Trial& trial = place->second;
    trial.op = &ops::info_of(op);
    std::set<Kernels> seen{place->first};
    for (size_t shape = 0; is_new && shape < gpu::kMostShapes; ++shape) {
      if (seen.insert(kernels_of(op, false, shape)).second) trial.other_shapes.push_back(shape);
    }
    for (const OpCase& each : cases_like(op)) trial.due |= trial.cases.emplace(each.name, each).second;
  }

  void finish_preparing() override {
    const std::vector<ops::Op> displaced = library_trials_.run_checks();
    dry_run([&] {
      for (const ops::Op& op : displaced) execute_portably(op);
    });
    LibraryGpu::finish_preparing();
    for (auto& [kernels, trial] : trials_) {
      if (!trial.due) continue;
      trial.route = choose_route(kernels, trial);
      trial.due = false;
      uses_cpu_ = uses_cpu_ || trial.route == Route::kCpu;
    }
  }

  // Only here, and not on the backends of self-checks, the tuner and the doctor, whose buffers come and go:
  // wiring memory amid constant allocation has crashed macOS.
  void finish_reserving() override { gpu()->driver->keep_resident(); }

  Route choose_route(const Kernels& kernels, Trial& trial) {
    trial.shape.reset();
    const Fault fault = find_fault(kernels, trial, plain_tiles());
    if (!fault) return Route::kAsPlanned;
    const bool heavy = trial.op->load == ops::kHeavy;
    const bool tiled = std::ranges::any_of(kernels, gpu::uses_tiles);
    const std::string problem = fmt::format("{} failed its self-check on {} ({})", trial.op->name, info().id,
                                            fault->substr(0, fault->find('\n')));
    // Tiles that take the device down would do so in every shape, each time for two more runs.
    for (const size_t shape : trial.other_shapes) {
      if ((tiled && is_crash(*fault)) || find_fault(kernels, trial, plain_tiles(), shape)) continue;
      if (warned_.emplace(trial.op->name, Route::kOtherShape).second)
        warn("{}, so it runs in another shape, which may be slower; `temper doctor` makes a report", problem);
      trial.shape = shape;
      return Route::kOtherShape;
    }
    const bool plain = tiled && !plain_tiles() && !find_fault(kernels, trial, true);
    if (heavy && !plain && !options_.allow_cpu_fallback) {
      fail(
          "{}: use --device cpu, or --allow-cpu-fallback to move only that op there; `temper doctor` makes a "
          "report",
          problem);
    }
    const Route route = plain ? Route::kPlainTiles : Route::kCpu;
    if (warned_.emplace(trial.op->name, route).second) {
      warn("{}, so it runs {}, which is slower; `temper doctor` makes a report", problem,
           plain ? "without the matrix unit" : "on the CPU");
    }
    return route;
  }

  Fault find_fault(const Kernels& kernels, const Trial& trial, bool plain, std::optional<size_t> shape = {}) {
    // The cases need a workspace of their own. Preparing them builds the kernels of another route, if need
    // be.
    GpuBackend bench(gpu(), {.plain_tiles = plain, .shape = shape});
    std::string identity = bench.details() + info().name + version();
    if (shape) identity += fmt::format(" shape {}", *shape);
    for (const gpu::KernelSpec& kernel : kernels) identity += gpu()->text_of(kernel).source;
    // An earlier pass stands only for kernels that have been built again in this run.
    const bool ready = plain == plain_tiles() && !shape &&
                       std::all_of(kernels.begin(), kernels.end(), [&](const auto& kernel) {
                         return gpu()->kernels.at(kernel).handle != nullptr;
                       });
    return check_.find_fault(identity, trial.cases, bench, ready);
  }

  DeviceOptions options_;
  SelfCheck check_{options_.threads};
  LibraryTrials library_trials_{gpu(), check_};
  std::map<Kernels, Trial> trials_;
  std::set<std::pair<std::string_view, Route>> warned_;  // empty while every op runs as planned
  bool uses_cpu_ = false;
  bool warned_of_refusal_ = false;
};

}  // namespace

std::unique_ptr<Backend> open_checked_gpu(std::unique_ptr<gpu::Driver> driver, const DeviceOptions& options,
                                          gpu::Libraries libraries) {
  const gpu::GpuOptions gpu_options{
      .plain_tiles = options.plain_tiles, .portable = options.portable, .apple_shapes = options.apple_shapes};
  const std::shared_ptr<gpu::Gpu> device = gpu::share(std::move(driver), gpu_options);
  // Before any plan, since a library changes what memory a model needs.
  for (const gpu::Contender& contender : libraries.contenders) {
    if (auto library = open_if_faster(device, contender)) libraries.found.push_back(std::move(library));
  }
  if (!options.self_check) return std::make_unique<LibraryGpu>(device, gpu_options, std::move(libraries));
  return std::make_unique<CheckedGpu>(device, gpu_options, std::move(libraries), options);
}

}  // namespace temper
