#include "backend/devices/checked_gpu.h"

#include <algorithm>
#include <set>

#include "backend/check/operand_values.h"
#include "backend/devices/library_gpu.h"
#include "backend/devices/library_trials.h"
#include "base/error.h"
#include "base/log.h"
#include "base/version.h"

namespace temper {
namespace {

using Kernels = std::vector<gpu::KernelSpec>;
using Fault = SelfCheck::Fault;

class CheckedGpu final : public LibraryGpu {
 public:
  CheckedGpu(std::unique_ptr<gpu::Driver> driver, const DeviceOptions& options, gpu::Libraries libraries)
      : LibraryGpu(gpu::share(std::move(driver), gpu_options(options)), gpu_options(options),
                   std::move(libraries)),
        options_(options) {}

  // An op on the CPU cannot be recorded.
  bool can_replay() const override { return !uses_cpu_ && LibraryGpu::can_replay(); }

 private:
  enum class Route { kAsPlanned, kPlainTiles, kCpu };

  // Ops that launch the same kernels share one verdict and one route.
  struct Trial {
    const ops::OpInfo* op = nullptr;
    SelfCheck::Cases cases;
    bool due = false;  // some cases have not been tried
    Route route = Route::kAsPlanned;
  };

  void execute(const ops::Op& op) override {
    const auto library = library_for(op);
    if (!library || library_trials_.has_failed(*library, op)) return execute_portably(op);
    execute_on(*library, op);
    if (!in_dry_run()) return;
    // The library may fail its check after the workspace has been sized, so the portable kernels' scratch
    // counts.
    Kernels kernels = kernels_of(op, /*tuned=*/false);
    if (!counting_only()) library_trials_.add_op(library, op, std::move(kernels));
  }

  void execute_portably(const ops::Op& op) {
    if (in_dry_run() && !counting_only()) add_op(op);
    const Route route =
        in_dry_run() || warned_.empty() ? Route::kAsPlanned : trials_.at(kernels_of(op)).route;
    if (route == Route::kCpu) return run_elsewhere(op, *this, check_.cpu());
    launch_kernels(op, plain_tiles() || route == Route::kPlainTiles);
  }

  void add_op(const ops::Op& op) {
    Trial& trial = trials_[kernels_of(op)];
    trial.op = &ops::info_of(op);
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

  Route choose_route(const Kernels& kernels, const Trial& trial) {
    const Fault fault = find_fault(kernels, trial, plain_tiles());
    if (!fault) return Route::kAsPlanned;
    const bool heavy = trial.op->load == ops::kHeavy;
    const bool tiled = std::ranges::any_of(kernels, gpu::uses_tiles);
    const bool plain = tiled && !plain_tiles() && !find_fault(kernels, trial, true);
    const std::string problem = fmt::format("{} failed its self-check on {} ({})", trial.op->name, info().id,
                                            fault->substr(0, fault->find('\n')));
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

  Fault find_fault(const Kernels& kernels, const Trial& trial, bool plain) {
    // The cases need a workspace of their own. Preparing them builds the kernels on plain tiles, if need be.
    GpuBackend bench(gpu(), {plain});
    std::string identity = bench.details() + info().name + version();
    for (const gpu::KernelSpec& kernel : kernels) identity += gpu()->text_of(kernel).source;
    // An earlier pass stands only for kernels that have been built again in this run.
    const bool ready =
        plain == plain_tiles() && std::all_of(kernels.begin(), kernels.end(), [&](const auto& kernel) {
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
};

}  // namespace

gpu::GpuOptions gpu_options(const DeviceOptions& options) {
  return {
      .plain_tiles = options.plain_tiles, .portable = options.portable, .apple_shapes = options.apple_shapes};
}

std::unique_ptr<Backend> open_checked_gpu(std::unique_ptr<gpu::Driver> driver, const DeviceOptions& options,
                                          gpu::Libraries libraries) {
  return std::make_unique<CheckedGpu>(std::move(driver), options, std::move(libraries));
}

}  // namespace temper
