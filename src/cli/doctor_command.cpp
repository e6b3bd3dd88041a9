#include <fmt/ranges.h>
#include <sys/utsname.h>

#include "backend/cpu/cpu_backend.h"
#include "backend/devices/devices.h"
#include "backend/devices/kernel_files.h"
#include "base/json.h"
#include "base/log.h"
#include "base/version.h"
#include "cli/commands.h"
#include "jobs/doctor.h"

namespace temper::cli {
namespace {

struct DoctorOptions {
  DeviceOptions device;
  std::string kernel_folder;

  void declare(OptionTable& table) {
    table.section({"Doctor"})("write-kernels", kernel_folder,
                              "Check nothing, but write each GPU kernel's text below this folder",
                              {.placeholder = "DIR", .path = PathRole::kPath});
    device.declare(table);
  }
};

std::string system_name() {
  utsname names{};
  uname(&names);
  return fmt::format("{} {} {}", &names.sysname[0], &names.release[0], &names.machine[0]);
}

std::string table_of_times(const DoctorReport& report) {
  if (report.kernels.empty()) return "";
  std::string text =
      fmt::format("Timed     at a width of {}, with {} tokens\n", report.sizes.width, report.sizes.tokens);
  text += fmt::format("  {:<22}{:>10}{:>10}{:>9}{:>9}{:>9}\n", "kernel", "us", "limit", "of limit", "TFLOP/s",
                      "GB/s");
  for (const KernelTime& each : report.kernels) {
    text += fmt::format("  {:<22}{:>10.1f}{:>10.1f}{:>8.0f}%{:>9.3f}{:>9.1f}\n", each.name,
                        1e6 * each.seconds, 1e6 * each.limit_seconds, 100 * each.limit_seconds / each.seconds,
                        each.operations / each.seconds / 1e12, each.bytes / each.seconds / 1e9);
  }
  return text;
}

Json times_as_json(const DoctorReport& report) {
  if (report.kernels.empty()) return nullptr;
  Json kernels = Json::array();
  for (const KernelTime& each : report.kernels) {
    kernels.push_back({{"op", each.name},
                       {"ms", 1e3 * each.seconds},
                       {"limit_ms", 1e3 * each.limit_seconds},
                       {"operations", each.operations},
                       {"bytes", each.bytes}});
  }
  return {{"width", report.sizes.width}, {"tokens", report.sizes.tokens}, {"ops", kernels}};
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
  text += table_of_times(report);
  for (const auto& [check, problem] : report.failed)
    text += fmt::format("FAILED    {}: {}\n", check, problem);
  return text + fmt::format("Checks    {} passed, {} failed\n", report.passed, report.failed.size());
}

void print_folders(const std::vector<KernelFolder>& folders, bool json) {
  Json list = Json::array();
  std::string text;
  for (const auto& [path, kernels] : folders) {
    list.push_back({{"path", path.string()}, {"kernels", kernels}});
    text += fmt::format("{}: {} kernels\n", path, kernels);
  }
  json ? print_json({{"folders", list}}) : print(text);
}

int run_doctor(const DoctorOptions& options, bool json) {
  if (!options.kernel_folder.empty()) {
    print_folders(write_kernels(options.device.device, options.kernel_folder), json);
    return 0;
  }
  DeviceOptions unchecked = options.device;
  unchecked.self_check = false;  // its fallbacks would hide what the report is for
  const auto tested = open_device(unchecked);
  const DoctorReport report = examine(*tested, *open_cpu(tested->info().is_cpu ? 1 : unchecked.threads));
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
                {"copy_gb_per_s", or_null(report.copy_gb_per_s)},
                {"times", times_as_json(report)}});
  } else {
    print(as_text(*tested, report));
  }
  return report.failed.empty() ? 0 : 1;
}

}  // namespace

Command doctor_command() {
  return {"doctor", "Check a device's kernels against the CPU, and time the main ones", run_doctor};
}

}  // namespace temper::cli
