#include "jobs/train/train_data.h"

#include <algorithm>
#include <cmath>

#include "base/digest.h"
#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "data/files/data_files.h"
#include "run/run_record.h"
#include "text/chat/template_kwargs.h"
#include "train/schedule.h"

namespace temper {
namespace {

constexpr double kMostShareCut = 0.1;  // of the targets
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
    fail("{}: --valid {} leaves none of its {} different rows to train on", options.data, options.valid,
         rows);
  return held;
}

// A conversation's examples stay together, or held-out answers would be in the trained rows' prompts.
void split_rows(const TrainOptions& options, const Rows& all, Rows& train, Rows& valid) {
  const std::vector<Rows> groups = options.group_equal_rows ? related_rows(all) : single_rows(all);
  const int64_t wanted = rows_to_hold_out(options, std::ssize(groups));
  const int64_t rows = count_rows(all);
  if (rows > std::ssize(groups) && (wanted > 0 || options.valid.empty()))
    inform("{}: {} of {} rows repeat another row or its prompt, and stay on its side of the split",
           options.data, rows - std::ssize(groups), rows);

  // A group of more rows than all that are to be held out is trained on, unless most are that large.
  std::vector<int64_t> sizes(groups.size());
  std::ranges::transform(groups, sizes.begin(), count_rows);
  const auto median = sizes.begin() + std::ssize(sizes) / 2;
  std::nth_element(sizes.begin(), median, sizes.end());
  const int64_t largest = std::max(*median, rows * wanted / std::ssize(groups));
  Rows firsts;
  for (const Rows& group : groups) {
    if (count_rows(group) <= largest) firsts.push_back(group.front());
  }

  const Rows held = hold_out(firsts, std::min<int64_t>(wanted, std::ssize(firsts)), options.seed);
  for (const Rows& group : groups) {
    Rows& side = std::ranges::binary_search(held, group.front()) ? valid : train;
    side.insert(side.end(), group.begin(), group.end());
  }
  std::ranges::sort(train);  // into the files' order
  std::ranges::sort(valid);
}

// A tune that rarely sees the end of an answer does not learn to stop.
void refuse_much_cutting(const TrainOptions& options, const std::string& file, const Dataset& rows,
                         std::optional<int64_t> context) {
  if (options.allow_cut_rows || options.from_record || rows.share_cut() <= kMostShareCut) return;
  fail("{}: cutting rows loses {:.1f}% of the targets: {}, or give --allow-cut-rows to go on without them",
       file, 100 * rows.share_cut(),
       rows.length_needed > context.value_or(INT64_MAX)
           ? fmt::format("shorten the rows, since the longest needs {} tokens and the model's context is {}",
                         rows.length_needed, *context)
           : fmt::format("give --max-length {}", rows.length_needed));
}

void report_overlap(const std::string& file, const Overlap& overlap, int64_t rows) {
  if (overlap.equal > 0)
    warn("{}: {} of {} held-out rows are also trained on, which flatters the held-out loss", file,
         overlap.equal, rows);
  if (overlap.same_prompt > 0)
    warn("{}: {} of {} held-out rows have the prompt of a row that is trained on", file, overlap.same_prompt,
         rows);
}

// Nothing if the rows differ in that. Rows that are no chats leave it as it was.
std::optional<bool> shared_thinking(const Dataset& rows, std::optional<bool> before) {
  if (rows.rows_thinking > 0 && rows.rows_not_thinking > 0) return std::nullopt;
  return rows.rows_thinking + rows.rows_not_thinking > 0 ? std::optional(rows.rows_thinking > 0) : before;
}

}  // namespace

DatasetOptions dataset_options(const TrainOptions& options, std::optional<int64_t> context, bool held_out) {
  DatasetOptions reading =
      dataset_options(options.max_length, context, options.read, held_out, options.device.threads);
  reading.piece_length = std::min(options.piece_length.value_or(reading.piece_length), reading.max_length);
  return reading;
}

TrainData::TrainData(const TrainOptions& options, const TextCodec& codec, std::optional<int64_t> context)
    : text(codec.options()) {
  DatasetOptions reading = dataset_options(options, context);
  main = load_dataset(options.data, codec, reading);
  inform("Read {}", describe(main));
  refuse_much_cutting(options, options.data, main, context);

  const bool has_own_split = options.valid.empty() && !find_data_files(options.data).valid.empty();
  if (has_own_split || !as_number(options.valid)) {
    const std::string& file = has_own_split ? options.data : options.valid;
    reading.held_out = true;
    separate = load_dataset(file, codec, reading);
    inform("Read to hold out {}", describe(separate));
    refuse_much_cutting(options, file, separate, context);
    train = rows_of(main.examples);
    valid = rows_of(separate.examples);
    if (!has_own_split) valid_file = options.valid;
    overlap = overlap_of(valid, train);
    report_overlap(file, overlap, count_rows(valid));
  } else {
    split_rows(options, rows_of(main.examples), train, valid);
  }
  if (const int64_t held = count_distinct_rows(valid); held > 0 && held < kFewestHeldOutRows) {
    inform("The held-out set is tiny ({}): too few rows for its loss to decide anything; --valid gives more",
           held == 1 ? "one row" : fmt::format("{} different rows", held));
  }

  piece_length = reading.piece_length;
  max_length = options.max_length.value_or(piece_length);
  for (const Dataset* rows : {&main, &separate}) {
    for (const Example& example : rows->examples)
      max_length = std::max<int64_t>(max_length, std::ssize(example.ids));
  }
}

Json TrainData::record(const TrainOptions& options) const {
  const RowCounts counts = count(train);
  return {{"file", std::filesystem::absolute(options.data).string()},
          {"valid_file", valid_file ? Json(std::filesystem::absolute(*valid_file).string()) : Json()},
          {"piece_length", piece_length},
          {"equal_rows_together", options.group_equal_rows},
          {"thinking_by_row", text.thinking_by_row},
          {"thinking", or_null(shared_thinking(main, text.rows_think))},
          {"chat_template_kwargs", template_kwargs_over(text.chat_template_kwargs, main.shared_kwargs)},
          {"given_chat_template_kwargs", template_kwargs_over(text.chat_template_kwargs, "")},
          {"rows_read", main.rows_read},
          {"rows_cut", main.rows_cut},
          {"targets_cut", main.targets_cut},
          {"length_needed", main.length_needed},
          {"rows_with_empty_prompt", main.rows_with_empty_prompt},
          {"rows_spelling_special_tokens", main.rows_spelling_special_tokens},
          {"rows_without_targets", main.rows_without_targets},
          {"rows_skipped", main.rows_skipped},
          {"rows_trained", train.size()},
          {"rows_held_out", valid.size()},
          {"distinct_rows_held_out", count_distinct_rows(valid)},
          {"rows_held_out_and_trained", overlap.equal},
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
