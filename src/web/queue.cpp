#include "web/queue.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <set>

#include "base/error.h"
#include "base/files.h"
#include "base/log_entry.h"
#include "base/quote.h"
#include "run/run_files.h"
#include "web/catalogue.h"
#include "web/live_files.h"
#include "web/locks.h"

namespace temper::web {

namespace {

constexpr const char* kQueueFile = "queue.json";

// The names are part of the queue's format.
template <class Job, class Visit>
void for_each_job_field(Job& job, Visit visit) {
  visit("id", job.id);
  visit("run", job.run);
  visit("export_folder", job.export_folder);
  visit("request", job.request);
  visit("device", job.device);
  visit("made_folder", job.made_folder);
  visit("waiting", job.waiting);
  visit("stop_asked", job.stop_asked);
  visit("log_start", job.log_start);
}

std::vector<QueuedJob> jobs_in(const Json& queue, const Path& file) {
  try {
    if (queue.at("format_version").get<int64_t>() > kQueueFormatVersion)
      fail("{}: a newer Temper wrote this queue", file);
    std::vector<QueuedJob> jobs;
    for (const Json& entry : queue.at("jobs")) {
      for_each_job_field(jobs.emplace_back(),
                         [&](const char* name, auto& field) { entry.at(name).get_to(field); });
    }
    return jobs;
  } catch (const Json::exception& error) {
    fail("{}: the queue is damaged ({}); deleting it loses no run", file, error.what());
  }
}

auto find_job(std::vector<QueuedJob>& jobs, const std::string& run, const std::string& export_folder) {
  return std::find_if(jobs.begin(), jobs.end(), [&](const QueuedJob& job) {
    return job.run == run && job.export_folder == export_folder;
  });
}

}  // namespace

std::vector<QueuedJob> JobQueue::jobs() const {
  const Path file = workspace_.state_file(kQueueFile);
  if (!is_plain_file(file)) return {};
  std::vector<QueuedJob> jobs = jobs_in(read_json_object(file), file);
  std::erase_if(jobs, [&](const QueuedJob& job) {
    try {
      return !is_plain_folder(workspace_.path_of(job.run));
    } catch (const Error&) {
      return true;
    }
  });
  return jobs;
}

void JobQueue::save(const std::vector<QueuedJob>& jobs) const {
  Json list = Json::array();
  for (const QueuedJob& job : jobs) {
    Json& entry = list.emplace_back();
    for_each_job_field(job, [&](const char* name, const auto& field) { entry[name] = field; });
  }
  write_file(workspace_.state_file(kQueueFile),
             to_text({{"format_version", kQueueFormatVersion}, {"jobs", list}}, 2) + "\n");
}

void JobQueue::edit(const std::function<void(std::vector<QueuedJob>&)>& change) {
  const FileLock lock(workspace_.state_file("queue.lock"));
  std::vector<QueuedJob> all = jobs();
  change(all);
}

Path JobQueue::log_of(const QueuedJob& job) const {
  return workspace_.state_file(fmt::format("{}.log", job.id));
}

Path JobQueue::result_of(const QueuedJob& job) const {
  return workspace_.state_file(fmt::format("{}.json", job.id));
}

bool JobQueue::is_running(const QueuedJob& job) const { return !job.waiting && is_locked(log_of(job)); }

bool JobQueue::is_replaced(const QueuedJob& job) const {
  if (!job.trains() || job.waiting || is_running(job)) return false;
  std::error_code absent;  // which gives the earliest time
  const auto trained = fs::last_write_time(workspace_.path_of(job.run) / kRunLockFile, absent);
  return trained > fs::last_write_time(log_of(job), absent) + std::chrono::seconds(1);
}

Arguments JobQueue::arguments_of(const QueuedJob& job) const {
  if (!job.trains()) {
    refuse_if_needed(job.run + "/" + job.export_folder, "replaced");
    return export_arguments(workspace_, job.run, job.request, job.export_folder);
  }
  Arguments arguments = recipe_arguments("train", workspace_, job.request);
  if (const std::string text = text_at(job.request, "template"); !text.empty())
    arguments.push_back(template_argument(workspace_, text));
  arguments.push_back("--output=" + workspace_.input(job.run));
  if (is_run_folder(workspace_.path_of(job.run))) arguments.emplace_back("--resume");
  return arguments;
}

void JobQueue::refuse_if_busy(const std::string& run, const std::vector<QueuedJob>& jobs,
                              bool also_exports) const {
  const bool has_job = std::any_of(jobs.begin(), jobs.end(), [&](const QueuedJob& job) {
    return job.run == run && (also_exports || job.trains()) && (job.waiting || is_running(job));
  });
  if (has_job || is_locked(workspace_.path_of(run) / kRunLockFile))
    fail("{} is in use: stop it first", quote(run));
}

void JobQueue::enqueue(QueuedJob job, std::vector<QueuedJob>& jobs) const {
  if (std::count_if(jobs.begin(), jobs.end(), [](const QueuedJob& each) { return each.waiting; }) >=
      kMostWaitingJobs)
    fail("the queue is full, with {} jobs", kMostWaitingJobs);
  if (const auto before = find_job(jobs, job.run, job.export_folder); before != jobs.end()) {
    if (before->waiting || is_running(*before)) fail("that is under way already");
    job.id = before->id;
    job.made_folder = before->made_folder;
    jobs.erase(before);
  } else {
    for (const QueuedJob& other : jobs) job.id = std::max(job.id, other.id);
    for (++job.id; is_plain_file(log_of(job));) ++job.id;  // that of a run which is gone
  }
  std::error_code absent;
  const uintmax_t logged = fs::file_size(log_of(job), absent);
  job.log_start = absent ? 0 : static_cast<int64_t>(logged);
  fs::remove(result_of(job));
  jobs.push_back(std::move(job));
  save(jobs);
}

void JobQueue::add_run(const std::string& run, const Json& recipe, const std::string& device) {
  const Path folder = naming("name", [&] { return workspace_.path_of(run); });
  if (*Path(run).begin() == kUploadFolder) fail("name: {} is for uploaded data", quote(kUploadFolder));
  for (Path above = folder.parent_path(); above != workspace_.root(); above = above.parent_path()) {
    if (is_run_folder(above)) fail("name: {} would be inside another run", quote(run));
  }
  recipe_arguments("train", workspace_, recipe);
  edit([&](std::vector<QueuedJob>& jobs) {
    if (fs::exists(folder)) fail("name: {} exists already; choose another", quote(run));
    make_folders(folder);
    try {
      enqueue({.run = run, .request = recipe, .device = device, .made_folder = true}, jobs);
    } catch (const Error&) {
      fs::remove(folder);
      throw;
    }
  });
}

void JobQueue::submit(QueuedJob job) {
  arguments_of(job);
  edit([&](std::vector<QueuedJob>& jobs) {
    refuse_if_busy(job.run, jobs, job.trains());
    // Neither its log nor the right to delete the folder passes to another's run.
    std::erase_if(jobs, [&](const QueuedJob& each) { return each.run == job.run && is_replaced(each); });
    enqueue(job, jobs);
  });
}

void JobQueue::stop(const std::string& run, const std::string& export_folder) {
  edit([&](std::vector<QueuedJob>& jobs) {
    const auto job = find_job(jobs, run, export_folder);
    const bool is_ours = job != jobs.end() && (job->waiting || is_running(*job));
    if (!is_ours && !export_folder.empty()) return;
    const Path lock = is_ours ? log_of(*job) : workspace_.path_of(run) / kRunLockFile;
    if (!terminate_holders(lock) && is_locked(lock))
      fail("{} cannot be stopped from here: its process is another user's, or on another machine",
           quote(run));
    if (!is_ours) return;
    job->waiting = false;
    job->stop_asked = true;
    save(jobs);
  });
}

void JobQueue::remove(const std::string& run) {
  edit([&](std::vector<QueuedJob>& jobs) {
    refuse_if_busy(run, jobs, true);
    const auto job = find_job(jobs, run, "");
    if (job == jobs.end() || !job->made_folder || is_replaced(*job))
      fail("{} was not made here, so it is not deleted from here", quote(run));
    const Path folder = workspace_.path_of(run);
    for (const QueuedJob& other : jobs) {
      if (other.run.starts_with(run + "/")) fail("{} holds the run {}", quote(run), quote(other.run));
    }
    for (const auto& entry : fs::recursive_directory_iterator(folder)) {
      if (is_plain_folder(entry) && is_run_folder(entry))
        fail("{} holds the run {}", quote(run),
             quote(entry.path().lexically_relative(workspace_.root()).string()));
    }
    refuse_if_needed(run, "deleted");
    fs::remove_all(folder);
    for (const QueuedJob& each : jobs) {
      if (each.run != run) continue;
      fs::remove(log_of(each));
      fs::remove(result_of(each));
    }
    std::erase_if(jobs, [&](const QueuedJob& each) { return each.run == run; });
    save(jobs);
  });
}

// The lock comes first, so that a job never seems to have ended before it has begun.
void JobQueue::start(QueuedJob& job, const std::vector<QueuedJob>& jobs) {
  const Descriptor log(open_or_create(log_of(job), O_WRONLY | O_APPEND));
  if (flock(log.get(), LOCK_EX) != 0) fail("{}: cannot lock: {}", log_of(job), std::strerror(errno));
  job.waiting = false;
  save(jobs);
  try {
    Arguments arguments = arguments_of(job);  // again, since the files may have changed
    if (!job.device.empty()) clear_device_(job.device);
    const Descriptor result(open_or_create(result_of(job), O_WRONLY | O_TRUNC));
    unreaped_.push_back(spawn(command_(std::move(arguments), job.device), -1, result.get(), log.get()));
  } catch (const std::runtime_error& error) {
    const std::string line = to_text(LogEntry{LogLevel::kError, error.what()}.json()) + "\n";
    if (write(log.get(), line.data(), line.size()) < 0) throw;
  }
}

void JobQueue::advance() {
  std::erase_if(unreaped_, [](pid_t pid) { return waitpid(pid, nullptr, WNOHANG) != 0; });
  const auto any_is_due = [](const std::vector<QueuedJob>& jobs, const std::set<std::string>& busy) {
    return std::any_of(jobs.begin(), jobs.end(),
                       [&](const QueuedJob& job) { return job.waiting && !busy.contains(job.device); });
  };
  if (!any_is_due(jobs(), {})) return;
  edit([&](std::vector<QueuedJob>& jobs) {
    std::set<std::string> busy;
    for (const QueuedJob& job : jobs) {
      if (!job.device.empty() && is_running(job)) busy.insert(job.device);
    }
    if (!any_is_due(jobs, busy)) return;
    for (const std::string& run : catalogue_of(workspace_).runs) {
      const Path lock = workspace_.root() / run / kRunLockFile;  // in which a process notes its device
      const std::string device = is_locked(lock) ? record_at(lock).device : "";
      if (!device.empty()) busy.insert(device);
    }
    for (QueuedJob& job : jobs) {
      if (job.waiting && (job.device.empty() || busy.insert(job.device).second)) start(job, jobs);
    }
  });
}

}  // namespace temper::web
