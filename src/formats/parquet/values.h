#pragma once

#include <string_view>

#include "base/json_fwd.h"
#include "formats/parquet/metadata.h"

namespace temper::parquet {

// Whether a leaf's values can be given as JSON.
bool has_json_form(const Field& field);

// A value from a ValueDecoder, of a field that has_json_form().
Json json_form(std::string_view bytes, const Field& field);

}  // namespace temper::parquet
