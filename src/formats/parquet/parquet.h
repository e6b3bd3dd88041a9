#pragma once

#include <cstdint>
#include <functional>

#include "base/files.h"
#include "base/json_fwd.h"

namespace temper {

// Calls `visit` with each row of a Parquet file, as an object with the columns in the file's order. Rows are
// numbered from 1. Lists become arrays; structs and maps become objects. Every column and struct field is
// present, as null where the row has no value.
//
// Columns of a type that JSON lacks (bytes, decimals, dates, times) are never read: their values are left out
// of the rows, and one warning names them. A damaged or unsupported file is an Error that names it. Whatever
// `visit` throws passes through unchanged.
void read_parquet(const Path& file, const std::function<void(Json row, int64_t number)>& visit);

}  // namespace temper
