#pragma once

#include <optional>

#include "base/files.h"
#include "models/language/config_reader.h"

namespace temper {

// A model folder's config.json, or its params.json if it has only that: then it is in Meta's layout.
Path config_file(const Path& folder);

// Reads either kind. An architecture or a setting that the decoder lacks is an Error.
DecoderConfig read_decoder_config(const Path& file);

// The context length alone, of a model of any architecture, if the file is there and states it.
std::optional<int64_t> stated_context(const Path& file);

}  // namespace temper
