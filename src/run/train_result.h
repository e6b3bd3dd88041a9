#pragma once

#include <cstdint>
#include <optional>

#include "base/json_fwd.h"

namespace temper {

struct TrainResult {
  int64_t steps = 0;  // taken so far, including those before a resume
  int64_t skipped_steps = 0;
  bool interrupted = false;
  int64_t peak_bytes = 0;
  std::optional<double> loss;  // of the last step
  std::optional<double> valid_loss_before;
  std::optional<double> valid_loss_after;
  std::optional<int64_t> best_step;
  std::optional<double> best_valid_loss;
};

Json to_json(const TrainResult& result);

}  // namespace temper
