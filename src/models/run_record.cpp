#include "models/run_record.h"

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "models/json_fields.h"

namespace temper {
namespace {

// The last held-out loss must exceed the lowest by both this share and this many nats.
constexpr double kClearShare = 0.05;
constexpr double kClearNats = 0.02;

bool is_run(const Path& folder) {
  std::error_code ignored;
  return std::filesystem::exists(folder / kRunRecordFile, ignored);
}

std::optional<double> number_at(const Json& record, const std::string& path) {
  const Json::json_pointer at(path);
  if (!record.contains(at) || !record.at(at).is_number()) return std::nullopt;
  return record.at(at).get<double>();
}

// An interrupted run's is from its last evaluation.
std::optional<double> last_held_out_loss(const Json& record) {
  const Json::json_pointer at("/result/valid_losses");
  if (!record.contains(at) || !record.at(at).is_array() || record.at(at).empty()) return std::nullopt;
  return number_at(record.at(at).back(), "/loss");
}

void tell_if_unfinished(const Path& run) {
  const Json record = read_run_record(run);
  const Json::json_pointer at("/result/interrupted");
  if (!record.contains(at) || record.at(at) != true) return;
  warn("{} is unfinished: it stopped after step {} of {}, and its command with --resume continues it",
       run.string(), number_at(record, "/result/steps").value_or(0),
       number_at(record, "/options/steps").value_or(0));
}

}  // namespace

bool holds_out_enough(const Json& record) {
  const std::optional<double> distinct = number_at(record, "/data/distinct_rows_held_out");
  return (distinct ? distinct : number_at(record, "/data/rows_held_out")) >= kFewestHeldOutRows;
}

Json read_run_record(const Path& folder) {
  if (!is_run(folder)) return {};
  const std::string file = (folder / kRunRecordFile).string();
  Json record = read_json_object(file);
  if (JsonFields(record, file).count("format_version") > kRunFormatVersion)
    fail("{}: a newer Temper wrote this run", file);
  return record;
}

bool prefers_best(const Path& run) {
  if (!is_run(run / "best")) return false;
  const Json record = read_run_record(run);
  const std::optional<double> last = last_held_out_loss(record);
  const std::optional<double> best = number_at(record, "/result/best_valid_loss");
  return last && best && *last - *best > std::max(kClearShare * *best, kClearNats) &&
         holds_out_enough(record);
}

Path adapter_meant_by(const Path& name) {
  const Path given = name.has_filename() ? name : name.parent_path();
  const Path parent = given.has_parent_path() ? given.parent_path() : ".";
  std::error_code ignored;
  const bool is_last = given.filename() == "last" && !std::filesystem::exists(given, ignored);
  if ((is_last || given.filename() == "best") && is_run(parent)) {
    tell_if_unfinished(parent);
    return is_last ? parent : name;
  }
  if (!is_run(name) && std::filesystem::exists(name / "checkpoints" / "last.safetensors", ignored))
    fail("{} is unfinished, and has no adapter yet: its command with --resume continues it", name.string());
  tell_if_unfinished(name);
  if (!prefers_best(name)) return name;
  const Json record = read_run_record(name);
  inform("Using the best adapter, {} (step {}, held-out loss {:.4f}): {} is clearly worse ({:.4f})",
         (name / "best").string(), number_at(record, "/result/best_step").value_or(0),
         *number_at(record, "/result/best_valid_loss"), (name / "last").string(),
         *last_held_out_loss(record));
  return name / "best";
}

}  // namespace temper
