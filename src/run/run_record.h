#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "base/json.h"
#include "base/option.h"
#include "text/chat/text_options.h"

namespace temper {

constexpr int kRunFormatVersion = 1;

// A loss over fewer held-out rows says too little to decide anything.
constexpr int64_t kFewestHeldOutRows = 5;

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

// A run's run.json, or the same record in its checkpoint or lock file. This is the only reader of its keys;
// new_record() writes them. What a record lacks has the value that runs from before that key had.
struct RunRecord {                // NOLINT(bugprone-exception-escape): Json's destructor allocates
  struct Base {                   // NOLINT(bugprone-exception-escape)
    std::string model, revision;  // an absolute path, or an id and its commit
    std::string quantize, helper;
    Json config;  // a language model's config.json
    std::string config_fingerprint, weights_fingerprint, adapter_fingerprint, helper_fingerprint;
  };
  struct Data {
    std::string file, valid_file;
    std::string fingerprint, valid_fingerprint;
    std::optional<int64_t> rows_held_out, distinct_rows_held_out, piece_length;
    std::optional<bool> equal_rows_together;  // the first release did not record it
    int64_t image_rules = 1;
  };
  struct Text {
    std::optional<std::string> chat_template;  // empty text if the model had none
    std::optional<int64_t> template_time;      // in seconds since 1970, if the template writes the date
    bool own_template = false, own_tokenizer = false;  // rather than the base's
    std::optional<std::string> system;                 // the tune's default
    std::optional<std::string> given_system;           // what rows without one got
    bool has_no_system = false, system_is_developers = false;
    std::optional<bool> thinking;    // --thinking
    std::optional<bool> rows_think;  // if all rows agree
    bool thinking_by_row = true;
    // chat_template_kwargs as JSON, or empty: the tune's default, and what rows got beside their own.
    std::string kwargs, given_kwargs;
    std::vector<std::string> special_tokens;
    bool spelled_tools = true;
    std::optional<int64_t> longest_row;
  };
  // The options that others than `train` need. options/recorded_options.h gives all.
  struct Options {
    std::optional<int64_t> steps;
    std::string valid, adapter, trigger;
  };

  RunRecord() = default;
  // A key of the wrong type is an Error.
  RunRecord(Json stored, Path run_folder);

  std::string file() const;  // for messages
  bool exists() const { return !document.empty(); }
  // The value that is stored for `option`, or nothing if the record lacks its key.
  const Json* find(const Option& option) const;
  // Whether the held-out loss can decide anything. Equal rows count once.
  bool holds_out_enough() const;
  // Fills in what `given` leaves open. `system` is one of the two system messages in `text`.
  void take_text(const std::optional<std::string>& system, TextOptions& given) const;
  // The same, to read the run's rows again. What they share was not added to held-out rows that lack it.
  void take_text_of_training(TextOptions& given) const;

  Path folder;
  Json document;  // as stored
  std::string temper_version;
  ModelKind kind = ModelKind::kText;
  Options options;
  Json adam;  // AdamW's betas and epsilon, which no flag sets
  Base base;
  Data data;
  Text text;
  std::string device;                 // that trains or trained it
  std::optional<TrainResult> result;  // once an adapter is saved
  std::optional<double> last_valid_loss;
  bool finished = false;
};

// Null if the folder is no run's. A record from a newer release is an Error.
std::shared_ptr<const RunRecord> read_run_record(const Path& folder);
void write_run_record(const Path& folder, const Json& record);

}  // namespace temper
