#include "run/train_result.h"

#include "base/json.h"

namespace temper {

Json to_json(const TrainResult& result) {
  return {{"steps", result.steps},
          {"skipped_steps", result.skipped_steps},
          {"interrupted", result.interrupted},
          {"loss", or_null(result.loss)},
          {"valid_loss_before", or_null(result.valid_loss_before)},
          {"valid_loss_after", or_null(result.valid_loss_after)},
          {"best_step", or_null(result.best_step)},
          {"best_valid_loss", or_null(result.best_valid_loss)},
          {"peak_bytes", result.peak_bytes}};
}

}  // namespace temper
