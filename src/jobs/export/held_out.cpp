#include "jobs/export/held_out.h"

#include <algorithm>

#include "base/error.h"
#include "base/log_filter.h"
#include "jobs/train/train_data.h"
#include "jobs/tune.h"
#include "options/recorded_options.h"
#include "train/schedule.h"

namespace temper {
namespace {

// The size of a sample of the trained rows.
constexpr int64_t kMostSampledRows = 64;
constexpr int64_t kSampledTokens = 32768;

// Reading a pipe again would wait for a writer, or take the export's own standard input.
void refuse_stream(const std::string& data) {
  std::error_code absent;
  if (data == "/dev/stdin" || data.starts_with("/dev/fd/") || data.starts_with("/proc/self/fd/") ||
      std::filesystem::is_other(data, absent))
    fail("{}: the run read its rows from a pipe, so they cannot be read again", data);
}

std::vector<Example> copies_of(const Rows& rows) {
  std::vector<Example> examples;
  for (const Example* row : rows) examples.push_back(*row);
  return examples;
}

TrainOptions options_of_training(const RunRecord& record) {
  if (record.data.file.empty()) fail("{}: this names no data", record.file());
  TrainOptions training = options_of_run(record);
  training.text.inherit_system = false;
  return training;
}

// A run's rows, made again from its record, whatever the export is told about its text.
class RecordedRows {
 public:
  explicit RecordedRows(const ModelSource& run)
      : data_(run.record->data),
        training_(options_of_training(*run.record)),
        codec_(open_codec(run, training_.text)) {}

  bool has_valid_file() const { return !as_number(training_.valid); }

  std::vector<Example> held_out() const {
    const std::string& file = has_valid_file() ? training_.valid : training_.data;
    refuse_stream(file);
    // With a file of their own, the rows to train on need not be there any more.
    std::vector<Example> examples =
        has_valid_file() ? load_dataset(file, codec_, dataset_options(training_, std::nullopt, true)).examples
                         : copies_of(TrainData(training_, codec_, std::nullopt).valid);
    if (fingerprint(rows_of(examples)) != data_.valid_fingerprint)
      fail("{}: the rows that the run held out have changed", file);
    return examples;
  }

  std::vector<Example> trained_sample() const {
    refuse_stream(training_.data);
    TrainOptions training = training_;
    if (has_valid_file()) training.valid = "0";
    TrainData rows(training, codec_, std::nullopt);
    if (fingerprint(rows.train) != data_.fingerprint)
      fail("{}: the rows that the run was trained on have changed", training.data);
    const int64_t all = std::ssize(rows.train);
    const int64_t wanted =
        std::clamp(kSampledTokens * all / count(rows.train).tokens, kFewestHeldOutRows, kMostSampledRows);
    return copies_of(hold_out(rows.train, std::min(wanted, all), training.seed));
  }

 private:
  RunRecord::Data data_;
  TrainOptions training_;
  TextCodec codec_;
};

}  // namespace

CheckRows rows_to_check(const ModelSource& run) {
  // Training has said all that there is to say of these rows.
  const LogFilter silence([](LogLevel, std::string_view) { return false; });
  const RecordedRows rows(run);
  if (run.record->holds_out_enough()) return {rows.held_out()};
  try {
    return {rows.trained_sample(), false};
  } catch (const Error&) {
    if (!rows.has_valid_file()) throw;
    return {rows.held_out()};
  }
}

}  // namespace temper
