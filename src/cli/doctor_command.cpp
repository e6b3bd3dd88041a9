#include <fmt/ranges.h>
#include <sys/utsname.h>

#include "backend/cpu/cpu_backend.h"
#include "backend/devices/devices.h"
#include "base/json.h"
#include "base/log.h"
#include "base/version.h"
#include "cli/commands.h"
#include "jobs/doctor.h"

namespace temper::cli {
namespace {

std::string system_name() {
  utsname names{};
  uname(&names);
  return fmt::format("{} {} {}", &names.sysname[0], &names.release[0], &names.machine[0]);
}

std::string as_text(const Backend& tested, const DoctorReport& report) {
  const DeviceInfo& device = tested.info();
  std::string text = fmt::format("Temper    {} on {}\nDevice    {} ({}, {})\nKernels   {}\n", version(),
                                 system_name(), device.id, device.name, format_bytes(device.memory_bytes),
                                 device.is_cpu ? "compared with themselves on one thread" : tested.details());
  if (!report.training.losses.empty()) {
    text += fmt::format("Losses    {:.4f}\n  on CPU  {:.4f}\n", fmt::join(report.training.losses, " "),
                        fmt::join(report.training.cpu_losses, " "));
  }
  if (report.gemm_tflops) text += fmt::format("GEMM      {:.3g} TFLOP/s\n", *report.gemm_tflops);
  if (report.copy_gb_per_s) text += fmt::format("Copy      {:.4g} GB/s\n", *report.copy_gb_per_s);
  for (const auto& [check, problem] : report.failed)
    text += fmt::format("FAILED    {}: {}\n", check, problem);
  return text + fmt::format("Checks    {} passed, {} failed\n", report.passed, report.failed.size());
}

int run_doctor(const DeviceOptions& options, bool json) {
  DeviceOptions unchecked = options;
  unchecked.self_check = false;  // its fallbacks would hide what the report is for
  const auto tested = open_device(unchecked);
  const DoctorReport report = examine(*tested, *open_cpu(tested->info().is_cpu ? 1 : options.threads));
  if (json) {
    Json failed = Json::array();
    for (const auto& [check, problem] : report.failed)
      failed.push_back({{"check", check}, {"problem", problem}});
    print_json({{"device", tested->info().id},
                {"name", tested->info().name},
                {"details", tested->details()},
                {"version", version()},
                {"system", system_name()},
                {"passed", report.passed},
                {"failed", failed},
                {"losses", report.training.losses},
                {"cpu_losses", report.training.cpu_losses},
                {"gemm_tflops", or_null(report.gemm_tflops)},
                {"copy_gb_per_s", or_null(report.copy_gb_per_s)}});
  } else {
    print(as_text(*tested, report));
  }
  return report.failed.empty() ? 0 : 1;
}

}  // namespace

Command doctor_command() { return {"doctor", "Check every kernel on a device against the CPU", run_doctor}; }

}  // namespace temper::cli
