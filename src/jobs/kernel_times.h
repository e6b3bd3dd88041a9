#pragma once

#include <functional>
#include <string>
#include <vector>

#include "backend/profile.h"

// The doctor's timings of the kernels that most of training and generation is spent in.
namespace temper {

// Of a model like Llama 3.1 8B, at its own width or a fraction of it.
struct TrialSizes {
  int64_t width = 0;
  int64_t tokens = 0;  // in a training pass
  // An op that is bound by memory takes turns on this much of it, so that no cache holds its operands.
  int64_t streamed_bytes = 0;
};

// The largest at which the device is soon done, and that leave it most of its memory.
TrialSizes trial_sizes(const Limits& limits, int64_t available_bytes);

struct KernelTrial {
  std::string name;  // "matmul nt nf4"
  std::function<OpTime()> run;
};

// Each takes its memory when it is run, and gives it back.
std::vector<KernelTrial> kernel_trials(Backend& backend, const TrialSizes& sizes);

// For one call.
struct KernelTime {
  std::string name;
  double seconds = 0;
  double limit_seconds = 0;
  double operations = 0;
  double bytes = 0;
};

// The limit of products is the best rate in `limits` or of a matmul in `times`.
std::vector<KernelTime> beside_limits(const std::vector<OpTime>& times, Limits limits);

}  // namespace temper
