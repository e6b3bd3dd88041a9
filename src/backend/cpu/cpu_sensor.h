#pragma once

#include <map>

#include "backend/reading.h"
#include "base/files.h"

// The whole machine's processors, and the memory that this process may use. Tests give a `root` of their own.
namespace temper::cpu {

// Totals since the machine started.
struct Counters {
  struct Energy {
    int64_t microjoules = 0;
    int64_t range = 0;  // at which it starts from zero again
  };

  int64_t busy_ticks = 0;
  int64_t idle_ticks = 0;
  std::map<Path, Energy> packages;
};

Counters read_counters(const Path& root = "/");

// The mean load and power between two times.
Reading rates_between(const Counters& before, const Counters& after, double seconds);

// The hottest package's temperature.
std::optional<double> temperature(const Path& root = "/");

Sensor open_sensor();

}  // namespace temper::cpu
