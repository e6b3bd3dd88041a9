#include "jobs/train/train_result.h"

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

TrainResult finished_result(const Json& record) {
  const Json& stored = record.at("result");
  const auto number = [&](const char* key) {
    return stored.value(key, Json()).is_number() ? std::optional(stored.at(key).get<double>()) : std::nullopt;
  };
  const auto whole = [&](const char* key) { return static_cast<int64_t>(number(key).value_or(0)); };
  return {.steps = whole("steps"),
          .skipped_steps = whole("skipped_steps"),
          .peak_bytes = whole("peak_bytes"),
          .loss = number("loss"),
          .valid_loss_before = number("valid_loss_before"),
          .valid_loss_after = number("valid_loss_after"),
          .best_step = number("best_step") ? std::optional(whole("best_step")) : std::nullopt,
          .best_valid_loss = number("best_valid_loss")};
}

}  // namespace temper
