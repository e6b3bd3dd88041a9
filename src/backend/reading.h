#pragma once

#include <cstdint>
#include <functional>
#include <optional>

namespace temper {

// A device's state now, with every process counted. What is unknown is empty.
struct Reading {
  std::optional<int64_t> memory_used_bytes;
  std::optional<int64_t> memory_total_bytes;
  std::optional<double> load_percent;
  std::optional<double> temperature_celsius;
  std::optional<double> power_watts;
};

// Reads one device, for one thread at a time.
using Sensor = std::function<Reading()>;

}  // namespace temper
