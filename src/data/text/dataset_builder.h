#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/log.h"
#include "data/files/excerpt.h"
#include "data/text/dataset.h"
#include "data/text/row_encoder.h"
#include "system/ahead.h"

namespace temper {

// A row of plain text, in pieces.
struct DividedText {
  std::vector<Example> pieces;
  int64_t targets = 0;
  bool spells_special_token = false;
};

// Collects the examples of rows that come in order, and counts and reports what happens to them. Other
// threads may meanwhile use encoder().prepare() and prepare_plain_text().
class DatasetBuilder {
 public:
  // The codec and the options must outlive the builder.
  DatasetBuilder(const Path& data, const TextCodec& codec, const DatasetOptions& options)
      : data_(data), codec_(codec), options_(options), encoder_(codec, options.read.columns) {}

  const DatasetOptions& options() const { return options_; }
  const RowEncoder& encoder() const { return encoder_; }
  void prepare_plain_text(std::string_view text, Ahead<DividedText>& draft) const;

  void start_file(const Path& file);
  // These four are as in RowSink. A draft need not have been prepared.
  void add_row(const Json& row, RowDraft& draft, int64_t line);
  void add_plain_text(std::string_view text, Ahead<DividedText>& draft, int64_t line);
  void add_broken(const std::string& error);
  void note_guess(const std::string& guess) { guess_ = " (" + guess + ")"; }
  void end_file();

  Dataset finish();

 private:
  // The rows that one thing happened to.
  struct Tally {
    int64_t rows = 0;
    Excerpt places{5};
  };

  template <class Encode>
  bool try_encoding(int64_t line, const Encode& encode);
  DividedText encode_plain_text(std::string_view text) const;
  int64_t piece_length() const { return std::min(options_.piece_length, options_.max_length); }
  int64_t cut_to_length(Example& example, int64_t targets);
  void keep(Example example, int64_t line);
  void note(Tally& tally, int64_t line) const;
  void count_row();
  void show_rows(bool last) const;
  void check_targets() const;
  void report_thinking() const;
  void report(LogLevel level, const Tally& tally, std::string_view what, std::string_view ending = "") const;

  Path data_, file_;
  const TextCodec& codec_;
  const DatasetOptions& options_;
  RowEncoder encoder_;
  Dataset dataset_;
  int64_t rows_before_file_ = 0;
  std::string guess_;  // ends the error about a row of this file
  Tally cut_, dropped_, empty_, empty_prompt_, spelling_, divided_, split_;
  bool has_plain_text_ = false;
};

}  // namespace temper
