#include "train/train_data.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "base/digest.h"
#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "data/data_files.h"
#include "train/schedule.h"

namespace temper {
namespace {

constexpr int64_t kDefaultMaxLength = DatasetOptions().max_length;
// By default one row in twenty is held out, up to this many.
constexpr int64_t kMostHeldOut = 256;

int64_t rows_to_hold_out(const TrainOptions& options, int64_t rows) {
  if (options.valid.empty()) return std::min(rows / 20, kMostHeldOut);
  const double fraction = *as_number(options.valid);
  if (!(fraction >= 0 && fraction < 1))
    throw UsageError(fmt::format("--valid {}: a fraction must be at least 0 and below 1", options.valid));
  const int64_t held =
      fraction == 0 ? 0 : std::max<int64_t>(1, std::llround(fraction * static_cast<double>(rows)));
  if (held >= rows)
    fail("{}: --valid {} leaves none of its {} rows to train on", options.data, options.valid, rows);
  return held;
}

Rows with_rest_of_chats(const Rows& firsts, const Dataset& dataset) {
  Rows rows;
  for (const Example* example : firsts) {
    rows.push_back(example);
    for (; example != &dataset.examples.back() && example[1].continues_chat; ++example)
      rows.push_back(example + 1);
  }
  return rows;
}

}  // namespace

std::optional<double> as_number(const std::string& text) {
  char* end = nullptr;
  const double value = std::strtod(text.c_str(), &end);
  return *end == '\0' ? std::optional(value) : std::nullopt;
}

int64_t resolve_max_length(std::optional<int64_t> wanted, std::optional<int64_t> context) {
  if (context && wanted > context)
    warn("--max-length {} exceeds the model's context of {} tokens", *wanted, *context);
  return wanted.value_or(std::min(kDefaultMaxLength, context.value_or(kDefaultMaxLength)));
}

TrainData::TrainData(const TrainOptions& options, const TextCodec& codec, int64_t max_length)
    : main(load_dataset(options.data, codec, {max_length, options.read})) {
  inform("Read {}", describe(main));
  const bool has_own_split = options.valid.empty() && !find_data_files(options.data).valid.empty();
  if (has_own_split || !as_number(options.valid)) {
    separate =
        load_dataset(has_own_split ? options.data : options.valid, codec, {max_length, options.read, true});
    inform("Read to hold out {}", describe(separate));
    train = rows_of(main.examples);
    valid = rows_of(separate.examples);
    if (!has_own_split) valid_file = options.valid;
    return;
  }
  // A conversation's examples stay together, or held-out answers would be in the trained rows' prompts.
  Rows firsts = rows_of(main.examples);
  std::erase_if(firsts, [](const Example* example) { return example->continues_chat; });
  valid =
      with_rest_of_chats(hold_out(firsts, rows_to_hold_out(options, std::ssize(firsts)), options.seed), main);
  train = with_rest_of_chats(firsts, main);
}

Json TrainData::record(const TrainOptions& options) const {
  const RowCounts counts = count(train);
  return {{"file", std::filesystem::absolute(options.data).string()},
          {"valid_file", valid_file ? Json(std::filesystem::absolute(*valid_file).string()) : Json()},
          {"columns", options.read.columns},
          {"text_rows", options.read.text_rows},
          {"skip_bad_rows", options.read.skip_bad_rows},
          {"encoding", options.read.encoding},
          {"rows_read", main.rows_read},
          {"rows_cut", main.rows_cut},
          {"rows_without_targets", main.rows_without_targets},
          {"rows_skipped", main.rows_skipped},
          {"rows_trained", train.size()},
          {"rows_held_out", valid.size()},
          {"tokens", counts.tokens},
          {"targets", counts.targets},
          {"fingerprint", fingerprint(train)},
          {"valid_fingerprint", fingerprint(valid)}};
}

std::string fingerprint(const Rows& rows) {
  std::string chain;
  for (const Example* row : rows) {
    chain.append(reinterpret_cast<const char*>(row->ids.data()), row->ids.size() * sizeof(int32_t));
    chain.append(row->trained.begin(), row->trained.end());
    chain = digest(chain);
  }
  return chain;
}

}  // namespace temper
