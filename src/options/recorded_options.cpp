#include "options/recorded_options.h"

#include "base/error.h"
#include "base/version.h"
#include "run/run_adapter.h"
#include "run/run_files.h"

namespace temper {
namespace {

// Sets the options that `wanted` picks, and what no flag sets.
void take_options(const RunRecord& record, TrainOptions& options,
                  const std::function<bool(const OptionTable&, const Option&)>& wanted) {
  OptionTable table(options);
  for (const Option& usual : train_option_defaults()) {
    Option& option = table.at(usual.name);
    if (option.recorded == Recorded::kNo || !wanted(table, option)) continue;
    const std::vector<std::string> arguments = option.arguments_for(recorded_value(record, usual));
    try {
      if (!arguments.empty()) option.set(arguments);
    } catch (const UsageError& error) {
      fail("{}: {}: {}", record.file(), option.key, error.what());
    }
  }
  record.take_text_of_training(options.text);
  options.from_record = true;
  options.piece_length = record.data.piece_length;
  options.group_equal_rows = record.data.equal_rows_together.value_or(false);
  options.image.rules = record.data.image_rules;
}

}  // namespace

Json new_record(TrainOptions resolved, ModelKind kind, const Json& facts) {
  Json record = {{"format_version", kRunFormatVersion},
                 {"temper_version", version()},
                 {"options", Json::object()},
                 {"kind", name_of(kind)}};
  record.update(facts);
  for (const Option& option : OptionTable(resolved)) {
    // A language model's run has no keys for images. Nor has an ai-toolkit job's those that describe its
    // images and samples, since the job may say more of them than flags can.
    const bool left_out =
        kind == ModelKind::kText || (resolved.image.family && option.recorded == Recorded::kNoted);
    if (option.recorded == Recorded::kNo || (option.only_for == ModelKind::kImage && left_out)) continue;
    record[Json::json_pointer(option.key)] =
        option.path == PathRole::kNone || option.has_value() ? option.field.get() : Json();
  }
  record["options"]["adam"] = {resolved.optimizer.beta1, resolved.optimizer.beta2,
                               resolved.optimizer.epsilon};
  return record;
}

Json recorded_value(const RunRecord& record, const Option& option) {
  if (const Json* stored = record.find(option)) return *stored;
  return option.before.empty() ? option.field.get() : option.parse({option.before});
}

void take_recorded_options(const RunRecord& record, TrainOptions& options) {
  take_options(record, options, [&](const OptionTable& table, const Option& option) {
    return option.recorded == Recorded::kInherited && option.applies_to(record.kind) &&
           !table.is_decided(option);
  });
  // A run that started from another's last adapter goes on from it, whichever that run's name means today.
  if (const Path started_from = record.options.adapter;
      !started_from.empty() && started_from.filename() != kRunBestFolder) {
    std::string& start = options.adapter.empty() ? options.model : options.adapter;
    if (const auto other = read_run_record(start); other && prefers_best(*other)) start += "/last";
  }
}

TrainOptions options_of_run(const RunRecord& record) {
  TrainOptions options{.data = record.data.file};
  take_options(record, options,
               [&](const OptionTable&, const Option& option) { return option.applies_to(record.kind); });
  if (!record.data.valid_file.empty()) options.valid = record.data.valid_file;
  options.text.inherit_system = !record.text.has_no_system;
  return options;
}

}  // namespace temper
