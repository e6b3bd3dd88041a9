#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "backend/backend.h"

namespace temper {

// How a step's rows go through the model. It changes speed and memory, but the result only by rounding.
struct Plan {
  int64_t micro_batch_tokens = 0;
  bool recompute = false;
  int64_t workspace_bytes = 0;
};

struct PlanOptions {
  std::optional<int64_t> micro_batch_tokens;
  std::optional<bool> recompute;
};

struct Workload {
  int64_t longest_row = 0;
  int64_t most_tokens = 0;  // in a step
};

// Finds the fastest plan that `options` allow and the device has room for, by rehearsing `work` under each in
// turn, and reserves its memory. If none fits, the Error names the option to change.
Plan make_plan(Backend& backend, const Workload& workload, const PlanOptions& options,
               const std::function<void(const Plan&)>& work);

}  // namespace temper
