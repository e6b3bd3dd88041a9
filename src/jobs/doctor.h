#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backend/check/op_table.h"
#include "jobs/kernel_times.h"

namespace temper {

struct Finding {
  std::string check;
  std::string problem;  // may run to several lines, with a compiler's diagnostics
};

struct TrainingCheck {
  std::vector<double> losses;  // of each step
  std::vector<double> cpu_losses;
};

struct DoctorReport {
  int64_t passed = 0;
  std::vector<Finding> failed;
  TrainingCheck training;
  std::optional<double> gemm_tflops;
  std::optional<double> copy_gb_per_s;  // bytes read plus bytes written
  TrialSizes sizes;
  std::vector<KernelTime> kernels;
};

// Runs the op cases and a tiny model's training and generation on `tested` and on `cpu`, and
// measures `tested`. A check that throws is a finding like any other.
DoctorReport examine(Backend& tested, Backend& cpu, const std::vector<OpCase>& cases = op_cases());

}  // namespace temper
