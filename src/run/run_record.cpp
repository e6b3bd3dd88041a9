#include "run/run_record.h"

#include <set>

#include "base/error.h"
#include "base/json.h"
#include "base/json_fields.h"
#include "base/log.h"
#include "checkpoints/fingerprint.h"

namespace temper {
namespace {

// The last held-out loss must exceed the lowest by both this share and this many nats.
constexpr double kClearShare = 0.05;
constexpr double kClearNats = 0.02;

bool is_run(const Path& folder) {
  std::error_code ignored;
  return std::filesystem::exists(folder / kRunRecordFile, ignored);
}

// RUN, if `name` is RUN/`part`.
std::optional<Path> run_above(const Path& name, const char* part) {
  const Path given = name.has_filename() ? name : name.parent_path();
  const Path parent = given.has_parent_path() ? given.parent_path() : ".";
  return given.filename() == part && is_run(parent) ? std::optional(parent) : std::nullopt;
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
  if (!is_run(run / kRunBestFolder)) return false;
  const Json record = read_run_record(run);
  const std::optional<double> last = last_held_out_loss(record);
  const std::optional<double> best = number_at(record, "/result/best_valid_loss");
  return last && best && *last - *best > std::max(kClearShare * *best, kClearNats) &&
         holds_out_enough(record);
}

Path run_folder_of(const Path& name) {
  std::error_code ignored;
  return std::filesystem::exists(name, ignored) ? name : run_above(name, "last").value_or(name);
}

Path adapter_meant_by(const Path& name) {
  Path folder = run_folder_of(name);
  if (const std::optional<Path> run = folder != name ? folder : run_above(name, kRunBestFolder)) {
    tell_if_unfinished(*run);
    return folder;
  }
  std::error_code ignored;
  if (!is_run(name) && std::filesystem::exists(name / kRunCheckpointFile, ignored))
    fail("{} is unfinished, and has no adapter yet: its command with --resume continues it", name.string());
  tell_if_unfinished(name);
  if (!prefers_best(name)) return name;
  const Json record = read_run_record(name);
  inform("Using the best adapter, {} (step {}, held-out loss {:.4f}): {} is clearly worse ({:.4f})",
         (name / kRunBestFolder).string(), number_at(record, "/result/best_step").value_or(0),
         *number_at(record, "/result/best_valid_loss"), (name / "last").string(),
         *last_held_out_loss(record));
  return name / kRunBestFolder;
}

void expect_base_of(const Path& run, const OfferedBase& offered, std::unique_ptr<Weights>& weights) {
  const Json record = read_run_record(run);
  if (!record.contains("base")) return;
  weights = std::make_unique<FingerprintedWeights>(std::move(weights), [=](const std::string& seen) {
    const auto differs = [&](const char* key, const std::string& fingerprint) {
      return !fingerprint.empty() && record["base"].contains(key) && record["base"][key] != fingerprint;
    };
    const bool other_weights = differs("weights_fingerprint", seen);
    if (!other_weights && !differs("config_fingerprint", offered.config_fingerprint)) return;
    const std::string problem = fmt::format(
        "{} was trained on {} of {}", run.string(),
        other_weights ? "other weights than those" : "another configuration than that", offered.name);
    if (offered.is_implied) {
      fail(
          "{}, which has been replaced or changed since; give the base that you mean as MODEL, with "
          "--adapter {}",
          problem, run.string());
    }
    static std::set<std::string> told;  // an export loads its base several times
    if (told.insert(problem).second) warn("{}", problem);
  });
}

}  // namespace temper
