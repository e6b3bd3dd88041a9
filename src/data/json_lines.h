#pragma once

#include <cstdint>
#include <functional>

#include "base/files.h"
#include "base/integers.h"
#include "base/json_fwd.h"

namespace temper {

constexpr int64_t kMaxRowBytes = 16 * kMiB;

// Gets each row, a JSON object, with its line counted from 1.
using RowVisitor = std::function<void(const Json& row, int64_t line)>;

// Reads a file or pipe one line at a time, skipping blank lines. A file in another format is named as such.
void read_json_lines(const Path& file, const RowVisitor& visit);

}  // namespace temper
