#include "web/runs.h"

#include <sys/stat.h>

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/files.h"
#include "base/log_entry.h"
#include "base/quote.h"
#include "base/strings.h"
#include "checkpoints/adapter.h"
#include "run/run_adapter.h"
#include "run/run_files.h"
#include "web/catalogue.h"
#include "web/live_files.h"
#include "web/locks.h"

namespace temper::web {
namespace {

constexpr int64_t kShownLogBytes = 64 * kKiB;
constexpr int64_t kMetricsBytesAtOnce = 1 * kMiB;
constexpr int64_t kLastLineBytes = 4 * kKiB;
constexpr size_t kShownSamples = 240;

struct FileFacts {
  int64_t bytes = 0, modified = 0;  // seconds since 1970
};

// All zero unless it is a plain file.
FileFacts facts_of(const Path& file) {
  struct stat status{};
  if (lstat(file.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return {};
  return {status.st_size, status.st_mtime};
}

std::string read_part(const Path& file, int64_t start, int64_t most) {
  if (!is_plain_file(file)) return "";
  const File opened(std::fopen(file.c_str(), "rbe"), std::fclose);
  if (!opened || fseeko(opened.get(), start, SEEK_SET) != 0) return "";
  std::string bytes(most, '\0');
  bytes.resize(read_chunk(opened.get(), file, bytes).size());
  return bytes;
}

// Up to `most` bytes from the end, none before `first`, and starting with a whole line.
std::string read_end(const Path& file, int64_t most, int64_t first = 0) {
  const int64_t start = std::max(first, facts_of(file).bytes - most);
  const std::string text = read_part(file, start, most);
  return start == first ? text : text.substr(text.find('\n') + 1);
}

Path metrics_file(const Path& folder) {
  return folder / (is_plain_file(folder / kRunNewMetricsFile) ? kRunNewMetricsFile : kRunMetricsFile);
}

Json last_metrics(const Path& folder) {
  std::string text = read_end(metrics_file(folder), kLastLineBytes);
  text.resize(std::min(text.rfind('\n'), text.size()));
  return object_in([&] { return parse_json(text.substr(text.rfind('\n') + 1), kRunMetricsFile); });
}

// The message of the Error that `action` throws, or null.
Json problem_of(const std::function<void()>& action) {
  try {
    action();
    return {};
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

// The message of a log's last error, or empty.
std::string last_error(const std::vector<LogEntry>& log) {
  const auto last = std::find_if(log.rbegin(), log.rend(),
                                 [](const LogEntry& entry) { return entry.level == LogLevel::kError; });
  return last != log.rend() ? last->message : "";
}

// The "log" as text, and the "events" of its entries.
Json describe_log(const std::vector<LogEntry>& log) {
  std::string text;
  Json events = Json::array();
  for (const LogEntry& entry : log) {
    text += entry.text() + "\n";
    if (!entry.event.is_null()) events.push_back(entry.event);
  }
  return {{"log", text}, {"events", events}};
}

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json files_in(const Path& folder) {
  Json files = Json::array();
  for (const Path& file : listed_entries(folder)) {
    if (is_plain_file(file))
      files.push_back({{"name", file.filename().string()}, {"bytes", facts_of(file).bytes}});
  }
  return files;
}

class RunView {
 public:
  RunView(const Workspace& workspace, const JobQueue& queue, const std::vector<QueuedJob>& jobs,
          std::string name)
      : workspace_(workspace),
        queue_(queue),
        jobs_(jobs),
        name_(std::move(name)),
        folder_(workspace.path_of(name_)) {
    for (const QueuedJob& job : jobs) {
      if (job.run == name_ && job.trains()) job_ = &job;
    }
    if (job_ == nullptr && !is_run_folder(folder_))
      fail(ErrorCode::kNotFound, "there is no run {}", quote(name_));
    // Before the files are read, so that those of a run which has ended are its last.
    job_runs_ = job_ != nullptr && queue.is_running(*job_);
    if (job_ != nullptr && !job_runs_ && queue.is_replaced(*job_)) job_ = nullptr;
    running_ = job_runs_ || is_locked(folder_ / kRunLockFile);
    saved_ = saved_record(folder_);
    note_ = record_at(folder_ / kRunLockFile);
    record_ = saved_.finished || !note_.exists() ? saved_ : note_;
    last_ = last_metrics(folder_);
  }

  Json summary() const {
    const Json request = job_ != nullptr ? job_->request : Json::object();
    const std::string error = failure();
    // The adapter's record, even while another run is replacing it.
    const RunRecord tuned = record_at(folder_ / kRunRecordFile);
    Json model = request.contains("model") ? field_at(request, "/model", &Json::is_string)
                                           : text_or_null(record_.base.model);
    if (model.is_string() && model.get<std::string>().starts_with('/'))
      model = workspace_.name_of(model.get<std::string>()).value_or(model.get<std::string>());
    const int64_t logged = job_ != nullptr ? facts_of(queue_.log_of(*job_)).modified : 0;
    return {{"name", name_},
            {"state", state(error)},
            {"error", text_or_null(error)},
            {"position", job_ != nullptr ? position_of(*job_) : Json()},
            {"kind", record_.exists() ? Json(name_of(record_.kind)) : Json()},
            {"model", model},
            {"device", text_or_null(device())},
            {"step", field_at(last_, "/step", &Json::is_number)},
            {"steps", or_null(record_.options.steps)},
            {"loss", field_at(last_, "/loss", &Json::is_number)},
            {"has_adapter", is_plain_file(folder_ / kAdapterWeightsFile)},
            {"saved_step", saved_.result ? Json(saved_.result->steps) : Json()},
            {"replacing", output_of(folder_) != folder_},
            {"adapters", adapters(tuned)},
            {"has_template", !tuned.text.chat_template.value_or("").empty()},
            {"system", or_null(tuned.text.system)},
            {"modified", std::max(facts_of(metrics_file(folder_)).modified, logged)}};
  }

  Json details() const {
    Json all = summary();
    const auto object = [](const RunRecord& from, const char* pointer) {  // for the page to show as it is
      return field_at(from.document, pointer, &Json::is_object);
    };
    all.update({{"options", object(record_, "/options")},
                {"data", object(record_, "/data")},
                {"quantize", text_or_null(record_.base.quantize)},
                {"result", object(saved_, "/result")},
                {"log", nullptr},
                {"can_delete", job_ != nullptr && job_->made_folder},
                {"resume_problem", is_idle() && !saved_.finished ? problem_of([&] {
                   recipe_arguments("train", workspace_, resuming_job().request);
                 })
                                                                 : Json()},
                {"check_problem",
                 is_idle() ? problem_of([&] { check_rows_to_measure(workspace_, saved_); }) : Json()},
                {"files", files_in(folder_)},
                {"samples", samples()},
                {"exports", exports()}});
    if (job_ != nullptr) all.update(describe_log(parse_log(read_end(queue_.log_of(*job_), kShownLogBytes))));
    return all;
  }

  QueuedJob resuming_job() const {
    if (saved_.finished) fail("{} is finished", quote(name_));
    return {.run = name_,
            .request = job_ != nullptr ? job_->request : recipe_of_record(workspace_, record_),
            .device = device()};
  }

 private:
  bool is_idle() const { return !running_ && (job_ == nullptr || !job_->waiting); }

  // The best and the last, if they differ. The one that the run's name means comes first.
  Json adapters(const RunRecord& record) const {
    const TrainResult result = record.result.value_or(TrainResult());
    if (!is_plain_file(folder_ / kRunBestFolder / kAdapterWeightsFile) ||
        result.best_step.value_or(result.steps) == result.steps)
      return Json::array();
    const Json best = {
        {"name", "best"}, {"step", *result.best_step}, {"valid_loss", or_null(result.best_valid_loss)}};
    const Json last = {
        {"name", "last"}, {"step", result.steps}, {"valid_loss", or_null(result.valid_loss_after)}};
    return prefers_best(record) ? Json::array({best, last}) : Json::array({last, best});
  }

  std::string device() const {
    if (job_ != nullptr && (job_runs_ || job_->waiting || !note_.exists())) return job_->device;
    return (note_.exists() ? note_ : saved_).device;
  }

  const char* state(const std::string& error) const {
    if (running_) return job_runs_ && job_->stop_asked ? "stopping" : "running";
    if (!is_idle()) return "queued";
    return saved_.finished ? "finished" : error.empty() ? "stopped" : "failed";
  }

  std::string failure() const {
    if (!is_idle() || saved_.finished) return "";
    if (std::string error = job_ != nullptr ? last_error(log_of_attempt(*job_)) : ""; !error.empty())
      return error;
    const bool saved_last = saved_.result && last_.value("step", Json(0)) == saved_.result->steps;
    if (saved_last || (job_ != nullptr && job_->stop_asked)) return "";
    return job_ != nullptr
               ? "its process ended without a word, as when memory runs out or the machine restarts"
               : "its process ended without saving; the terminal that started it may say why";
  }

  std::vector<LogEntry> log_of_attempt(const QueuedJob& job) const {
    return parse_log(read_end(queue_.log_of(job), kShownLogBytes, job.log_start));
  }

  // Among those that wait for its device, from 1.
  Json position_of(const QueuedJob& job) const {
    if (!job.waiting) return {};
    return 1 + std::count_if(jobs_.data(), &job, [&](const QueuedJob& other) {
             return other.waiting && other.device == job.device;
           });
  }

  Json samples() const {
    Json names = Json::array();
    const Path output = output_of(folder_);
    if (!is_plain_folder(output) || !is_plain_folder(output / kRunSampleFolder)) return names;
    const std::vector<Path> files = listed_entries(output / kRunSampleFolder);
    for (size_t i = files.size() - std::min(files.size(), kShownSamples); i < files.size(); ++i) {
      if (!image_type(files[i]).empty()) names.push_back(files[i].lexically_relative(folder_).string());
    }
    return names;
  }

  Json exports() const {
    Json list = Json::array();
    for (const QueuedJob& job : jobs_) {
      if (job.run != name_ || job.trains()) continue;
      const bool running = queue_.is_running(job);
      Json result = object_at(queue_.result_of(job));
      result.erase("error");  // which the log has too
      const char* state = job.waiting       ? "queued"
                          : running         ? "running"
                          : !result.empty() ? "finished"
                          : job.stop_asked  ? "stopped"
                                            : "failed";
      Json files = Json::array();
      problem_of([&] { files = files_in(workspace_.path_of(name_ + "/" + job.export_folder)); });
      const std::vector<LogEntry> log = log_of_attempt(job);
      list.push_back({{"folder", job.export_folder},
                      {"state", state},
                      {"result", result},
                      {"error", last_error(log)},
                      {"log", to_json(log)},
                      {"outdated", !result.empty() && facts_of(queue_.result_of(job)).modified <
                                                          facts_of(folder_ / kAdapterWeightsFile).modified},
                      {"files", files}});
    }
    return list;
  }

  const Workspace& workspace_;
  const JobQueue& queue_;
  const std::vector<QueuedJob>& jobs_;
  std::string name_;
  Path folder_;
  const QueuedJob* job_ = nullptr;  // of its training
  bool job_runs_ = false, running_ = false;
  RunRecord saved_;   // run.json, which is written only with the adapter
  RunRecord note_;    // what the last process to train here put in the lock's file
  RunRecord record_;  // the later of those two
  Json last_;         // the last line of the metrics
};

}  // namespace

Json list_runs(const Workspace& workspace, const JobQueue& queue) {
  const std::vector<QueuedJob> jobs = queue.jobs();
  const Catalogue found = catalogue_of(workspace);
  std::set<std::string> names(found.runs.begin(), found.runs.end());
  for (const QueuedJob& job : jobs) names.insert(job.run);
  std::vector<Json> runs;
  // One may be deleted meanwhile, or have a name that the page cannot use.
  for (const std::string& name : names)
    problem_of([&] { runs.push_back(RunView(workspace, queue, jobs, name).summary()); });
  std::stable_sort(runs.begin(), runs.end(),
                   [](const Json& a, const Json& b) { return a.at("modified") > b.at("modified"); });
  return {{"runs", runs}, {"cut_short", found.cut_short}};
}

Json describe_run(const Workspace& workspace, const JobQueue& queue, const std::string& run) {
  return RunView(workspace, queue, queue.jobs(), run).details();
}

void check_run_exists(const Workspace& workspace, const JobQueue& queue, const std::string& run) {
  const RunView view(workspace, queue, queue.jobs(), run);
}

QueuedJob resuming_job(const Workspace& workspace, const JobQueue& queue, const std::string& run) {
  return RunView(workspace, queue, queue.jobs(), run).resuming_job();
}

Json read_metrics(const Path& folder, const std::string& cursor) {
  const Path file = metrics_file(folder);
  const FileFacts facts = facts_of(file);
  // The offset, and a hash of what comes just before it. A step that is taken again has another speed.
  const auto cursor_at = [&](int64_t offset) {
    const int64_t start = std::max<int64_t>(0, offset - 256);
    return fmt::format("{}:{}", offset, std::hash<std::string>()(read_part(file, start, offset - start)));
  };
  int64_t start = parse_count(cursor.substr(0, cursor.find(':'))).value_or(0);
  if (start > facts.bytes || cursor != cursor_at(start)) start = 0;
  std::string lines = read_part(file, start, std::min(kMetricsBytesAtOnce, facts.bytes - start));
  lines.resize(lines.rfind('\n') + 1);
  return {{"reset", start == 0},
          {"lines", lines},
          {"cursor", cursor_at(start + std::ssize(lines))},
          {"more", !lines.empty() && facts.bytes - start > kMetricsBytesAtOnce}};
}

}  // namespace temper::web
