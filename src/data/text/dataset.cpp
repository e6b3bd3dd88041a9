#include "data/text/dataset.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "data/files/data_files.h"
#include "data/files/excerpt.h"
#include "data/files/row_reader.h"
#include "data/text/packing.h"
#include "data/text/row_shapes.h"
#include "text/tokenizer/tokenizer.h"

namespace temper {
namespace {

constexpr int64_t kRowsPerProgress = 50000;
constexpr int64_t kSkippedRowsShown = 5;

// The rows that one thing happened to.
struct Tally {
  int64_t rows = 0;
  Excerpt places{5};
};

// Pieces of at most `length` tokens, in which each of the document's targets is a target once. A later piece
// starts with BOS if the tokenizer adds one, or else with the token before it.
std::vector<Example> divide(const Example& document, int64_t length, const std::vector<int32_t>& prefix) {
  std::vector<Example> pieces;
  const std::vector<int32_t>& ids = document.ids;
  for (int64_t at = 1; at < std::ssize(ids); at += length - 1) {
    Example& piece = pieces.emplace_back();
    piece.ids.assign(ids.begin() + at - 1, ids.begin() + std::min<int64_t>(at + length - 1, std::ssize(ids)));
    if (!prefix.empty()) piece.ids[0] = prefix[0];
    piece.trained.assign(piece.ids.size(), true);
    piece.trained[0] = false;
  }
  return pieces;
}

class DatasetBuilder : public RowSink {
 public:
  DatasetBuilder(const Path& data, const TextCodec& codec, const DatasetOptions& options)
      : data_(data), codec_(codec), options_(options), encoder_(codec, options.read.columns) {}

  void read(const Path& file) {
    file_ = file;
    const int64_t rows_before = dataset_.rows_read;
    read_rows(file, options_.read, *this);
    if (dataset_.rows_read == rows_before && file != data_) warn("{}: the file has no rows", file);
    dataset_.sources.push_back({file, dataset_.examples.size()});
  }

  void add_row(const Json& row, int64_t line) override {
    const int64_t skipped = dataset_.rows_skipped;
    std::vector<Example> examples = encoded(line, [&] { return encoder_.encode(row); });
    if (examples.empty() && dataset_.rows_skipped == skipped) count_row();  // marked as bad
    if (examples.empty()) return;
    if (examples.size() > 1) note(split_, line);
    note_flags(examples, line);
    if (const auto thinking = examples[0].thinking)
      ++(*thinking ? dataset_.rows_thinking : dataset_.rows_not_thinking);
    bool cut = false, kept = false;
    int64_t targets = 0;
    for (Example& example : examples) {
      cut |= cut_to_length(example);
      if (targets_of(example) == 0) continue;
      targets += targets_of(example);
      example.continues_chat = std::exchange(kept, true);
      keep(std::move(example), line);
    }
    if (cut) note(cut_, line);
    if (!kept) note(dropped_, line);
    if (targets == 1 && !cut) note(empty_, line);
    count_row();
  }

  void add_plain_text(std::string_view text, int64_t line) override {
    if (!options_.read.columns.empty()) fail("{}: plain text has no columns for --columns to name", file_);
    const std::vector<Example> whole =
        encoded(line, [&] { return std::vector{codec_.encode_document(text)}; });
    if (whole.empty()) return;
    note_flags(whole, line);
    dataset_.targets += targets_of(whole[0]);
    std::vector<Example> pieces = divide(whole[0], piece_length(), codec_.tokenizer().prefix());
    if (pieces.size() != 1) note(pieces.empty() ? dropped_ : divided_, line);
    for (Example& piece : pieces) keep(std::move(piece), line);
    has_plain_text_ = true;
    count_row();
  }

  void add_broken(const std::string& error) override {
    if (!options_.read.skip_bad_rows)
      fail("{}{}", error, dataset_.rows_read > 0 ? " (--skip-bad-rows passes over such rows)" : "");
    if (++dataset_.rows_skipped <= kSkippedRowsShown) warn("skipped {}", error);
    count_row();
  }

  Dataset finish() {
    if (dataset_.rows_read >= kRowsPerProgress) show_rows(true);
    encoder_.finish(data_.string(), dataset_.rows_read);
    check_targets();
    if (!encoder_.unused_keys().empty())
      warn("{}: these keys are not used: {}", data_, encoder_.unused_keys().text());
    if (!has_plain_text_ && options_.read.text_rows != ReadOptions().text_rows)
      warn("{}: --text-rows does nothing: it is for .txt and .md files", data_);
    if (dataset_.rows_skipped > 0)
      warn("{}: {} of {} rows skipped as broken", data_, dataset_.rows_skipped, dataset_.rows_read);
    report(LogLevel::kWarning, cut_, fmt::format("cut to {} tokens", options_.max_length),
           fmt::format(", which loses {} of {} targets ({:.1f}%); the longest needs {} tokens",
                       dataset_.targets_cut, dataset_.targets, 100 * dataset_.share_cut(),
                       dataset_.length_needed));
    report(LogLevel::kWarning, dropped_, "dropped for having no targets");
    report(LogLevel::kWarning, empty_, "have no target but the closing token");
    report(LogLevel::kWarning, empty_prompt_, "have an empty prompt");
    report(LogLevel::kWarning, spelling_, "spell a special token",
           ", which stays text unless --special-tokens names it");
    report(LogLevel::kInfo, divided_,
           fmt::format("divided into pieces of {} tokens, with nothing lost", piece_length()));
    report(LogLevel::kInfo, split_,
           "trained an answer at a time, because the chat template rewrites earlier turns");
    report_thinking();
    if (!encoder_.shared_kwargs().empty()) dataset_.shared_kwargs = to_text(encoder_.shared_kwargs());
    Excerpt shapes = encoder_.shapes();
    if (has_plain_text_) shapes.add("plain text, a row for each " + options_.read.text_rows);
    dataset_.shapes = shapes.text();
    if (!has_plain_text_) dataset_.shared_system = encoder_.shared_system();
    dataset_.system_is_developers = dataset_.shared_system && encoder_.all_start_as_developer();
    dataset_.rows_cut = cut_.rows;
    dataset_.rows_without_targets = dropped_.rows;
    dataset_.rows_with_empty_prompt = empty_prompt_.rows;
    dataset_.rows_spelling_special_tokens = spelling_.rows;
    return std::move(dataset_);
  }

 private:
  // Nothing if the row is broken.
  template <class Encode>
  std::vector<Example> encoded(int64_t line, const Encode& encode) {
    try {
      return encode();
    } catch (const Error& error) {
      add_broken(fmt::format("{}:{}: {}", file_, line, error.what()));
      return {};
    }
  }

  int64_t piece_length() const { return std::min(options_.piece_length, options_.max_length); }

  // Returns whether the cut lost a target.
  bool cut_to_length(Example& example) {
    const int64_t targets = targets_of(example);
    dataset_.targets += targets;
    dataset_.length_needed = std::max(dataset_.length_needed, length_of(example));
    if (std::ssize(example.ids) <= options_.max_length) return false;
    example.ids.resize(options_.max_length);
    example.trained.resize(options_.max_length);
    const int64_t lost = targets - targets_of(example);
    dataset_.targets_cut += lost;
    return lost > 0;
  }

  void note_flags(const std::vector<Example>& examples, int64_t line) {
    if (std::ranges::any_of(examples, &Example::empty_prompt)) note(empty_prompt_, line);
    if (std::ranges::any_of(examples, &Example::spells_special_token)) note(spelling_, line);
  }

  void keep(Example example, int64_t line) {
    example.ids.shrink_to_fit();
    example.trained.shrink_to_fit();
    example.line = line;
    dataset_.examples.push_back(std::move(example));
  }

  void note(Tally& tally, int64_t line) const {
    ++tally.rows;
    tally.places.add(
        fmt::format("{}{}", file_ == data_ ? "" : file_.lexically_relative(data_).string() + ":", line));
  }

  void count_row() {
    if (++dataset_.rows_read % kRowsPerProgress == 0) show_rows(false);
  }

  void show_rows(bool last) const {
    show_progress(fmt::format("Reading {}: {} rows", data_, dataset_.rows_read), last);
  }

  void check_targets() const {
    if (!dataset_.examples.empty()) return;
    const std::string name = data_.string();
    if (dataset_.rows_read == 0) fail("{}: the {} has no rows", name, file_ == data_ ? "file" : "folder");
    if (dataset_.rows_skipped == dataset_.rows_read)
      fail("{}: nothing to train on: every row is broken", name);
    fail("{}: nothing to train on: no row has {}", name,
         cut_.rows > 0
             ? fmt::format("a target in its first {} tokens; raise --max-length (the longest needs {})",
                           options_.max_length, dataset_.length_needed)
             : "any text or an assistant's message to learn");
  }

  void report_thinking() const {
    const int64_t on = dataset_.rows_thinking, off = dataset_.rows_not_thinking;
    if (!codec_.has_thinking_switch() || codec_.options().thinking || on + off == 0) return;
    inform(
        "{}: thinking is on in {} rows and off in {}; unless told otherwise, it is on where a row has "
        "reasoning",
        data_, on, off);
  }

  void report(LogLevel level, const Tally& tally, std::string_view what, std::string_view ending = "") const {
    if (tally.rows == 0) return;
    log_line(fmt::format("{}: {} of {} rows {} ({} {}){}", data_, tally.rows, dataset_.rows_read, what,
                         tally.rows == 1 ? "line" : "lines", tally.places.text(), ending),
             level);
  }

  Path data_, file_;
  const TextCodec& codec_;
  const DatasetOptions& options_;
  RowEncoder encoder_;
  Dataset dataset_;
  Tally cut_, dropped_, empty_, empty_prompt_, spelling_, divided_, split_;
  bool has_plain_text_ = false;
};

// For a folder, also logs which files are read and which are not.
std::vector<Path> files_to_read(const Path& data, bool held_out) {
  const DataFiles found = find_data_files(data, held_out);
  const std::vector<Path>* chosen = &found.train;
  if (held_out && !found.test.empty()) chosen = &found.test;
  if (held_out && !found.valid.empty()) chosen = &found.valid;
  Excerpt read(5), left(10);
  for (const std::vector<Path>* files : {&found.train, &found.valid, &found.test, &found.other}) {
    for (const Path& file : *files)
      (files == chosen ? read : left).add(file.lexically_relative(data).string());
  }
  if (chosen->front() != data)
    inform("{}: reading {}{}", data, read.text(), left.empty() ? "" : "; not " + left.text());
  return *chosen;
}

}  // namespace

DatasetOptions dataset_options(std::optional<int64_t> wanted, std::optional<int64_t> context,
                               const ReadOptions& read, bool held_out) {
  if (context && wanted > context)
    warn("--max-length {} exceeds the model's context of {} tokens", *wanted, *context);
  if (wanted) return {*wanted, read, held_out, *wanted};
  return {context.value_or(DatasetOptions().max_length), read, held_out};
}

Dataset load_dataset(const Path& data, const TextCodec& codec, const DatasetOptions& options) {
  if (const int64_t least = std::min(options.max_length, options.piece_length); least < 2)
    fail("expected a maximum length of at least 2 tokens, found {}", least);
  DatasetBuilder builder(data, codec, options);
  for (const Path& file : files_to_read(data, options.held_out)) builder.read(file);
  return builder.finish();
}

std::string describe(const Dataset& dataset) {
  return fmt::format("{} rows ({}): {} cut, {} without targets, {} skipped", dataset.rows_read,
                     dataset.shapes, dataset.rows_cut, dataset.rows_without_targets, dataset.rows_skipped);
}

}  // namespace temper
