#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "data/files/excerpt.h"
#include "data/files/field_names.h"
#include "data/text/row_marks.h"
#include "text/chat/codec.h"

namespace temper {

// Recognises each row's shape from its keys, and encodes it. docs/data.md lists the shapes.
class RowEncoder {
 public:
  // `columns` is as in ReadOptions; a mistake in it is a UsageError. The codec must outlive the encoder.
  RowEncoder(const TextCodec& codec, std::string_view columns);

  // More than one example if the chat template rewrites earlier turns, and none if the row is marked as bad.
  std::vector<Example> encode(const Json& row);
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
  void drop_repeated_input(RowFields& fields);
  void note_kwargs(const Json& kwargs);

  const TextCodec& codec_;
  ColumnMap columns_;
  RowMarks marks_;
  Excerpt shapes_{8}, unused_keys_{20}, renamings_{3};
  std::optional<bool> prompts_have_input_;
  std::optional<std::string> shared_system_;
  bool all_start_as_developer_ = true;
  Json shared_kwargs_;
};

}  // namespace temper
