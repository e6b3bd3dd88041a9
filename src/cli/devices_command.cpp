#include <fmt/ranges.h>

#include "backend/devices/devices.h"
#include "backend/devices/sensors.h"
#include "base/json.h"
#include "base/log.h"
#include "cli/commands.h"

namespace temper::cli {
namespace {

// A line under the device's own, unless nothing is known.
std::string describe_reading(const Reading& now) {
  std::vector<std::string> parts;
  if (now.memory_used_bytes) parts.push_back(format_bytes(*now.memory_used_bytes) + " in use");
  if (now.load_percent) parts.push_back(fmt::format("{:.0f}% load", *now.load_percent));
  if (now.temperature_celsius) parts.push_back(fmt::format("{:.0f} °C", *now.temperature_celsius));
  if (now.power_watts) parts.push_back(fmt::format("{:.0f} W", *now.power_watts));
  return parts.empty() ? "" : fmt::format("{:10}{}\n", "", fmt::join(parts, ", "));
}

int run_devices(const DeviceOptions& options, bool json) {
  const std::vector<BackendSurvey> backends = survey_backends();
  const DeviceChoice choice = choose_device(backends, options.device);
  Json devices = Json::array();
  Json problems = Json::object();
  std::string text;
  Sensors sensors;
  for (const auto& [name, found] : backends) {
    for (const DeviceInfo& device : found.devices) {
      const Reading now = sensors.read(device.id);
      devices.push_back({{"id", device.id},
                         {"name", device.name},
                         {"memory_bytes", device.memory_bytes},
                         {"integrated", device.integrated}});
      devices.back().update(to_json(now));
      text += fmt::format("{} {:<7} {}, {}{}\n", device.id == choice.device.id ? '*' : ' ', device.id,
                          device.name, format_bytes(device.memory_bytes),
                          device.integrated ? ", shared with the CPU" : "");
      text += describe_reading(now);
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

}  // namespace

Command devices_command() { return {"devices", "List the devices, and why any cannot be used", run_devices}; }

}  // namespace temper::cli
