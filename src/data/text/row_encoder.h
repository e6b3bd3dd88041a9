#pragma once

#include <atomic>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "data/files/excerpt.h"
#include "data/files/field_names.h"
#include "data/text/row_marks.h"
#include "data/text/row_shapes.h"
#include "system/ahead.h"
#include "text/chat/codec.h"

namespace temper {

// The work on a row that can be done before the rows above it are known. It points into the row.
struct RowDraft {
  Ahead<RowFields> fields;
  bool loses_nothing = false;  // check_nothing_lost() has passed
  bool drops_input = false;    // in `encoded`; it is a guess
  Ahead<EncodedRow> encoded;
};

// Encodes a dataset's rows in order. It decides what depends on earlier rows, and notes what all rows share.
class RowEncoder {
 public:
  // `columns` is as in ReadOptions; a mistake in it is a UsageError. The codec must outlive the encoder.
  RowEncoder(const TextCodec& codec, std::string_view columns);

  const ColumnMap& columns() const { return columns_; }

  // Saves encode() work, and may run on other threads beside it. Throws if the row is likely to be broken.
  void prepare(const Json& row, RowDraft& draft) const;
  // More than one example if the chat template rewrites earlier turns, and none if the row is marked as bad.
  std::vector<Example> encode(const Json& row, RowDraft& draft);
  // After the last of `rows`: says how keys were read and which rows were left out. Fails as
  // RowMarks::finish().
  void finish(std::string_view data, int64_t rows) const;

  const Excerpt& shapes() const { return shapes_; }  // the names of those met so far
  const Excerpt& unused_keys() const { return unused_keys_; }
  // The system message with which every row so far starts, if there is one.
  const std::optional<std::string>& shared_system() const { return shared_system_; }
  bool all_start_as_developer() const { return all_start_as_developer_; }
  // The chat_template_kwargs that every chat so far has, apart from enable_thinking. Null before the first.
  const Json& shared_kwargs() const { return shared_kwargs_; }

 private:
  enum class Inputs { kUnknown, kInPrompts, kApart };

  Inputs input_of(const RowFields& fields) const;
  bool drop_repeated_input(RowFields& fields);
  void note_kwargs(const Json& kwargs);

  const TextCodec& codec_;
  ColumnMap columns_;
  RowMarks marks_;
  Excerpt shapes_{8}, unused_keys_{20}, renamings_{3};
  std::atomic<Inputs> inputs_ = Inputs::kUnknown;  // prepare() reads it
  std::optional<std::string> shared_system_;
  bool all_start_as_developer_ = true;
  Json shared_kwargs_;
};

}  // namespace temper
