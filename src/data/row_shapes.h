#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"
#include "data/excerpt.h"
#include "text/codec.h"

namespace temper {

// Recognises each row's shape from its keys, and encodes it. docs/data.md lists the shapes.
class RowEncoder {
 public:
  // `columns` is as in ReadOptions; a mistake in it is a UsageError. The codec must outlive the encoder.
  RowEncoder(const TextCodec& codec, std::string_view columns);

  // More than one example if the chat template rewrites earlier turns.
  std::vector<Example> encode(const Json& row);

  const Excerpt& shapes() const { return shapes_; }  // the names of those met so far
  const Excerpt& unused_keys() const { return unused_keys_; }
  // The system message with which every row so far starts, if there is one.
  const std::optional<std::string>& shared_system() const { return shared_system_; }

 private:
  const TextCodec& codec_;
  std::map<std::string, std::string, std::less<>> columns_;  // by field
  Excerpt shapes_{8}, unused_keys_{20};
  std::optional<std::string> shared_system_;
};

}  // namespace temper
