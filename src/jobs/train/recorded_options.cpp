#include "jobs/train/recorded_options.h"

#include "base/json.h"
#include "base/json_fields.h"
#include "jobs/tune.h"
#include "run/run_record.h"

namespace temper {

void take_recorded_options(const Json& record, const std::string& source, TrainOptions& options) {
  const JsonFields fields(record, source);
  const std::optional<JsonFields> recorded = fields.object("options");
  if (!recorded) return;
  const auto take = [&]<class T>(const char* key, std::optional<T>& option, int least) {
    const Json* value = recorded->find(key);
    if (option || value == nullptr) return;
    if (!value->is_number() || *value < least || *value > INT32_MAX)
      recorded->reject(key, fmt::format("a number of at least {}", least));
    option = value->get<T>();
  };
  if (!options.epochs) take("steps", options.steps, 1);
  take("batch_size", options.batch_size, 1);
  take("max_length", options.max_length, 2);
  take("eval_every", options.eval_every, 0);
  take("rank", options.rank, 1);
  take("alpha", options.alpha, 0);
  take("lr", options.learning_rate, 0);
  take("warmup", options.warmup, 0);
  if (options.schedule.empty()) options.schedule = recorded->text("schedule", "");

  // A run that started from another's last adapter goes on from it, whichever that run's name means today.
  const Path started_from = recorded->text("adapter", "");
  if (!started_from.empty() && started_from.filename() != kRunBestFolder) {
    std::string& start = options.adapter.empty() ? options.model : options.adapter;
    if (prefers_best(start)) start += "/last";
  }

  // A system message that the rows to train on share was not added to held-out rows that have none.
  Json as_given = record;
  as_given["system"] = record.value("given_system", Json());
  take_recorded_text(as_given, source, options.text);
  options.from_record = true;
  if (const std::optional<JsonFields> data = fields.object("data")) {
    if (data->find("piece_length") != nullptr) options.piece_length = data->count("piece_length");
    options.group_equal_rows = data->flag("equal_rows_together", false);
    options.image.rules = data->count("image_rules", 1);
  }
}

}  // namespace temper
