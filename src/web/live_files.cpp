#include "web/live_files.h"

#include "base/error.h"
#include "run/run_files.h"
#include "web/workspace.h"

namespace temper::web {

Json object_in(const std::function<Json()>& read) {
  try {
    if (Json value = read(); value.is_object()) return value;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
  return Json::object();
}

Json object_at(const Path& file) {
  return object_in([&] { return is_plain_file(file) ? read_json_object(file) : Json(); });
}

RunRecord record_at(const Path& file) {
  RunRecord record;
  record.document = object_at(file);
  try {
    return {record.document, file.parent_path()};
  } catch (const Error&) {
    return record;
  }
}

Json field_at(const Json& object, const char* pointer, bool (Json::*is)() const noexcept) {
  const Json::json_pointer at(pointer);
  return object.contains(at) && (object.at(at).*is)() ? object.at(at) : Json();
}

Path output_of(const Path& run) {
  return is_plain_file(run / kRunNewMetricsFile) ? run / kRunNewFolder : run;
}

RunRecord saved_record(const Path& run) {
  const Path output = output_of(run);
  return is_plain_folder(output) ? record_at(output / kRunRecordFile) : RunRecord();
}

}  // namespace temper::web
