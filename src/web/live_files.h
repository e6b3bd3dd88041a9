#pragma once

#include <functional>

#include "run/run_record.h"

// The JSON of runs and jobs. Another process may be writing it, or a user may have edited it.
namespace temper::web {

// Whatever is not a whole object counts as an empty one.
Json object_in(const std::function<Json()>& read);
Json object_at(const Path& file);

// A record that is damaged has its `document`, but says nothing else.
RunRecord record_at(const Path& file);

// The value at a JSON pointer. Null unless it is there and has the wanted type.
Json field_at(const Json& object, const char* pointer, bool (Json::*is)() const noexcept);

// Where the latest run in that folder saves its adapters, record and samples.
Path output_of(const Path& run);
RunRecord saved_record(const Path& run);

}  // namespace temper::web
