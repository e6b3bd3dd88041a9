#include "backend/devices/checked_gpu.h"

#include <algorithm>
#include <set>

#include "backend/check/op_table.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/gpu/gpu_backend.h"
#include "backend/gpu/kernel_cache.h"
#include "base/error.h"
#include "base/log.h"
#include "base/version.h"

namespace temper {
namespace {

using Kernels = std::vector<gpu::KernelSpec>;
using Fault = std::optional<std::string>;

// A cached verdict is one of these, or else what was wrong. A faulting kernel can take the device down, or on
// ROCm the process, so a check is marked as begun before it starts. Ctrl-C can leave that mark too, so only a
// second one counts against the kernel.
constexpr std::string_view kUntried;
constexpr std::string_view kPassed = "passed";
constexpr std::string_view kBegun = "begun";
constexpr std::string_view kBegunTwice = "the check never finished, twice";

void transfer(Backend& from_backend, const Tensor& from, Backend& to_backend, const Tensor& to) {
  const DType type = from.type == DType::kI32 ? DType::kI32 : DType::kF32;
  std::vector<char> bytes(from.rows * from.cols * size_of(type));
  from_backend.read(from, type, bytes.data());
  to_backend.write(to, type, bytes.data());
}

// Runs an op on f32 copies of its operands, and copies the results back.
void run_elsewhere(ops::Op op, Backend& home, Backend& cpu) {
  std::vector<std::pair<Tensor, Tensor>> results;
  for (const ops::Operand& operand : ops::operands_of(op)) {
    Tensor& tensor = *operand.tensor;
    const Tensor copy =
        cpu.allocate(tensor.type == DType::kI32 ? DType::kI32 : DType::kF32, tensor.rows, tensor.cols);
    if (operand.access != ops::Access::kWrite) transfer(home, tensor, cpu, copy);
    if (operand.access != ops::Access::kRead) results.emplace_back(copy, tensor);
    tensor = copy;
  }
  cpu.prepare([&] { cpu.run(op); });
  cpu.run(op);
  for (const auto& [copy, original] : results) transfer(cpu, copy, home, original);
}

class CheckedGpu final : public gpu::GpuBackend {
 public:
  CheckedGpu(std::unique_ptr<gpu::Driver> driver, const DeviceOptions& options)
      : GpuBackend(gpu::share(std::move(driver)), {options.plain_tiles}), options_(options) {}

 private:
  enum class Route { kAsPlanned, kPlainTiles, kCpu };

  // Ops that launch the same kernels share their fate.
  struct Trial {
    std::string_view op;
    std::map<std::string, OpCase> cases;
    bool due = false;  // it has cases that have not been tried
    Route route = Route::kAsPlanned;
  };

  void execute(const ops::Op& op) override {
    if (rehearsing()) enrol(op);
    const Route route =
        rehearsing() || warned_.empty() ? Route::kAsPlanned : trials_.at(kernels_of(op)).route;
    if (route == Route::kCpu) return run_elsewhere(op, *this, cpu());
    launch_kernels(op, plain_tiles() || route == Route::kPlainTiles);
  }

  void enrol(const ops::Op& op) {
    Trial& trial = trials_[kernels_of(op)];
    trial.op = ops::name_of(op);
    for (const OpCase& each : cases_like(op)) trial.due |= trial.cases.emplace(each.name, each).second;
  }

  void finish_preparing() override {
    GpuBackend::finish_preparing();
    for (auto& [kernels, trial] : trials_) {
      if (!trial.due) continue;
      trial.route = choose_route(kernels, trial);
      trial.due = false;
    }
  }

  Route choose_route(const Kernels& kernels, const Trial& trial) {
    const Fault fault = find_fault(kernels, trial, plain_tiles());
    if (!fault) return Route::kAsPlanned;
    const bool heavy = gpu::uses_tiles(kernels.front().file);
    const bool plain = heavy && !plain_tiles() && !find_fault(kernels, trial, true);
    const std::string problem = fmt::format("{} failed its self-check on {} ({})", trial.op, info().id,
                                            fault->substr(0, fault->find('\n')));
    if (heavy && !plain && !options_.allow_cpu_fallback) {
      fail(
          "{}: use --device cpu, or --allow-cpu-fallback to move only that op there; `temper doctor` makes a "
          "report",
          problem);
    }
    const Route route = plain ? Route::kPlainTiles : Route::kCpu;
    if (warned_.emplace(trial.op, route).second) {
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

    for (const auto& [name, each] : trial.cases) {
      const std::string key = gpu::cache_key({identity, name}) + ".verdict";
      const std::string cached = gpu::read_cached(key).value_or("");
      if (cached == kPassed && ready) continue;
      if (cached != kPassed && cached != kUntried && cached != kBegun) {
        return fmt::format("{}; remembered in {}", cached, (gpu::cache_folder() / key).string());
      }
      gpu::write_cached(key, cached == kBegun ? kBegunTwice : kBegun);
      if (Fault fault = try_case(each, bench, key)) return fault;
    }
    return std::nullopt;
  }

  Fault try_case(const OpCase& each, Backend& bench, const std::string& key) {
    try {
      Fault fault = check_case(each, bench, cpu());
      gpu::write_cached(key, fault.value_or(std::string(kPassed)));
      return fault;
    } catch (const Error& refusal) {
      try {
        wait();
      } catch (const Error&) {
        fail("{} stopped in the self-check of {} ({}): run again; kernels that do this twice are avoided",
             info().id, each.name, refusal.what());
      }
      gpu::write_cached(key, kUntried);  // it could not be built or launched now, but may be in the next run
      return refusal.what();
    }
  }

  Backend& cpu() {
    if (!cpu_) cpu_ = open_cpu(options_.threads);
    return *cpu_;
  }

  DeviceOptions options_;
  std::unique_ptr<Backend> cpu_;
  std::map<Kernels, Trial> trials_;
  std::set<std::pair<std::string_view, Route>> warned_;  // empty while every op runs as planned
};

}  // namespace

std::unique_ptr<Backend> open_checked_gpu(std::unique_ptr<gpu::Driver> driver, const DeviceOptions& options) {
  return std::make_unique<CheckedGpu>(std::move(driver), options);
}

}  // namespace temper
