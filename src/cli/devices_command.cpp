#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "cli/commands.h"

namespace temper::cli {

int run_devices(const DeviceOptions& options, bool json) {
  const std::vector<BackendSurvey> backends = survey_backends();
  const DeviceChoice choice = choose_device(backends, options.device);
  Json devices = Json::array();
  Json problems = Json::object();
  std::string text;
  for (const auto& [name, found] : backends) {
    for (const DeviceInfo& device : found.devices) {
      devices.push_back({{"id", device.id},
                         {"name", device.name},
                         {"memory_bytes", device.memory_bytes},
                         {"integrated", device.integrated}});
      text += fmt::format("{} {:<7} {}, {}{}\n", device.id == choice.device.id ? '*' : ' ', device.id,
                          device.name, format_bytes(device.memory_bytes),
                          device.integrated ? ", shared with the CPU" : "");
    }
    if (found.problem.empty()) continue;
    problems[name] = found.problem;
    text += fmt::format("  {:<7} {}{}\n", name, found.devices.empty() ? "unusable: " : "", found.problem);
  }
  if (json) {
    print_json({{"devices", devices}, {"selected", choice.device.id}, {"problems", problems}});
  } else {
    print(fmt::format("{}* is what --device {} selects\n", text, options.device));
  }
  return 0;
}

}  // namespace temper::cli
