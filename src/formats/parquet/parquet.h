#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "base/files.h"
#include "base/json_fwd.h"

namespace temper {

// Calls `visit` with each row of a Parquet file, as an object with the columns in the file's order. Rows are
// numbered from 1. Lists become arrays; structs and maps become objects. Every column and struct field is
// present, as null where the row has no value. Strings are valid UTF-8. Columns of type JSON are parsed.
// Dates and times become ISO 8601 text, and decimals and UUIDs their exact text.
//
// Columns and fields of any other type, such as raw bytes, are never read: they are left out of the rows, and
// one warning names them, after `check_left_out` has had the chance to refuse each. A damaged or unsupported
// file is an Error that names it. Whatever `visit` throws passes through unchanged.
void read_parquet(const Path& file, const std::function<void(Json row, int64_t number)>& visit,
                  const std::function<void(std::string_view path)>& check_left_out = {});

// read_parquet() for a file in memory, as the fuzzer gives it.
void read_parquet_bytes(std::string_view bytes, std::string_view name,
                        const std::function<void(Json row, int64_t number)>& visit);

}  // namespace temper
