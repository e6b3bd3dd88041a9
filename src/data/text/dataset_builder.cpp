#include "data/text/dataset_builder.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "data/text/packing.h"
#include "text/tokenizer/tokenizer.h"

namespace temper {
namespace {

constexpr int64_t kRowsPerProgress = 50000;
constexpr int64_t kSkippedRowsShown = 5;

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

}  // namespace

void DatasetBuilder::start_file(const Path& file) {
  file_ = file;
  rows_before_file_ = dataset_.rows_read;
  guess_.clear();
}

void DatasetBuilder::end_file() {
  if (dataset_.rows_read == rows_before_file_ && file_ != data_) warn("{}: the file has no rows", file_);
  dataset_.sources.push_back({file_, dataset_.examples.size()});
}

// Returns false if the row is broken.
template <class Encode>
bool DatasetBuilder::try_encoding(int64_t line, const Encode& encode) {
  try {
    encode();
    return true;
  } catch (const Error& error) {
    add_broken(fmt::format("{}:{}: {}", file_, line, error.what()));
    return false;
  }
}

void DatasetBuilder::add_row(const Json& row, RowDraft& draft, int64_t line) {
  std::vector<Example> examples;
  if (!try_encoding(line, [&] { examples = encoder_.encode(row, draft); })) return;
  if (examples.empty()) return count_row();  // marked as bad
  if (examples.size() > 1) note(split_, line);
  if (std::ranges::any_of(examples, &Example::empty_prompt)) note(empty_prompt_, line);
  if (std::ranges::any_of(examples, &Example::spells_special_token)) note(spelling_, line);
  if (const auto thinking = examples[0].thinking)
    ++(*thinking ? dataset_.rows_thinking : dataset_.rows_not_thinking);
  bool cut = false;
  int64_t targets = 0;
  for (Example& example : examples) {
    const int64_t whole = targets_of(example), left = cut_to_length(example, whole);
    cut |= left < whole;
    if (left == 0) continue;
    example.continues_chat = targets > 0;
    targets += left;
    keep(std::move(example), line);
  }
  if (cut) note(cut_, line);
  if (targets == 0) note(dropped_, line);
  if (targets == 1 && !cut) note(empty_, line);
  count_row();
}

DividedText DatasetBuilder::encode_plain_text(std::string_view text) const {
  const Example whole = codec_.encode_document(text);
  return {divide(whole, piece_length(), codec_.tokenizer().prefix()), targets_of(whole),
          whole.spells_special_token};
}

void DatasetBuilder::prepare_plain_text(std::string_view text, Ahead<DividedText>& draft) const {
  draft.prepare([&] { return encode_plain_text(text); });
}

void DatasetBuilder::add_plain_text(std::string_view text, Ahead<DividedText>& draft, int64_t line) {
  if (!options_.read.columns.empty()) fail("{}: plain text has no columns for --columns to name", file_);
  DividedText divided;
  if (!try_encoding(line, [&] { divided = std::move(draft.get([&] { return encode_plain_text(text); })); }))
    return;
  if (divided.spells_special_token) note(spelling_, line);
  dataset_.targets += divided.targets;
  if (divided.pieces.size() != 1) note(divided.pieces.empty() ? dropped_ : divided_, line);
  for (Example& piece : divided.pieces) keep(std::move(piece), line);
  has_plain_text_ = true;
  count_row();
}

void DatasetBuilder::add_broken(const std::string& error) {
  if (!options_.read.skip_bad_rows)
    fail("{}{}{}", error, dataset_.rows_read > 0 ? " (--skip-bad-rows passes over such rows)" : "", guess_);
  if (++dataset_.rows_skipped <= kSkippedRowsShown) warn("skipped {}", error);
  count_row();
}

Dataset DatasetBuilder::finish() {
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

// Returns how many of the example's `targets` are left.
int64_t DatasetBuilder::cut_to_length(Example& example, int64_t targets) {
  dataset_.targets += targets;
  dataset_.length_needed = std::max(dataset_.length_needed, length_of(example));
  if (std::ssize(example.ids) <= options_.max_length) return targets;
  example.ids.resize(options_.max_length);
  example.trained.resize(options_.max_length);
  const int64_t left = targets_of(example);
  dataset_.targets_cut += targets - left;
  return left;
}

void DatasetBuilder::keep(Example example, int64_t line) {
  example.ids.shrink_to_fit();
  example.trained.shrink_to_fit();
  example.line = line;
  dataset_.examples.push_back(std::move(example));
}

void DatasetBuilder::note(Tally& tally, int64_t line) const {
  ++tally.rows;
  tally.places.add(
      fmt::format("{}{}", file_ == data_ ? "" : file_.lexically_relative(data_).string() + ":", line));
}

void DatasetBuilder::count_row() {
  if (++dataset_.rows_read % kRowsPerProgress == 0) show_rows(false);
}

void DatasetBuilder::show_rows(bool last) const {
  show_progress(fmt::format("Reading {}: {} rows", data_, dataset_.rows_read), last);
}

void DatasetBuilder::check_targets() const {
  if (!dataset_.examples.empty()) return;
  const std::string name = data_.string();
  if (dataset_.rows_read == 0) fail("{}: the {} has no rows", name, file_ == data_ ? "file" : "folder");
  if (dataset_.rows_skipped == dataset_.rows_read) fail("{}: nothing to train on: every row is broken", name);
  fail("{}: nothing to train on: no row has {}", name,
       cut_.rows > 0
           ? fmt::format("a target in its first {} tokens; raise --max-length (the longest needs {})",
                         options_.max_length, dataset_.length_needed)
           : "any text or an assistant's message to learn");
}

void DatasetBuilder::report_thinking() const {
  const int64_t on = dataset_.rows_thinking, off = dataset_.rows_not_thinking;
  if (!codec_.has_thinking_switch() || codec_.options().thinking || on + off == 0) return;
  inform(
      "{}: thinking is on in {} rows and off in {}; unless told otherwise, it is on where a row has "
      "reasoning",
      data_, on, off);
}

void DatasetBuilder::report(LogLevel level, const Tally& tally, std::string_view what,
                            std::string_view ending) const {
  if (tally.rows == 0) return;
  log_line(fmt::format("{}: {} of {} rows {} ({} {}){}", data_, tally.rows, dataset_.rows_read, what,
                       tally.rows == 1 ? "line" : "lines", tally.places.text(), ending),
           level);
}

}  // namespace temper
