#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "data/text/row_fields.h"
#include "text/chat/codec.h"

namespace temper {

struct EncodedRow {  // NOLINT(bugprone-exception-escape): Json's destructor allocates
  std::vector<Example> examples;
  std::optional<std::string> system;  // the text of the system message that starts the row
  bool starts_as_developer = false;
  Json kwargs;  // the row's chat_template_kwargs
};

// Encodes a row as its shape says, whatever other rows hold. docs/data.md lists the shapes.
EncodedRow encode_shape(const RowFields& fields, const TextCodec& codec);

}  // namespace temper
