#include "web/needs.h"

#include <span>

#include "base/error.h"
#include "base/quote.h"
#include "checkpoints/adapter.h"
#include "jobs/train/run_folder.h"
#include "web/live_files.h"

namespace temper::web {
namespace {

// Where a JSON object names a file or a folder, and what for.
struct Need {
  const char* pointer;
  const char* role;
};

constexpr Need kOfAnAdapter[] = {{"/base_model_name_or_path", "base"}};
constexpr Need kOfARun[] = {
    {"/base/model", "base"}, {"/data/file", "data"}, {"/data/valid_file", "held-out data"}};
constexpr Need kToResume[] = {{"/options/adapter", "adapter to start from"},
                              {"/base/helper", "helper adapter"}};
constexpr Need kOfARecipe[] = {{"/model", "model"},
                               {"/data", "data"},
                               {"/options/valid", "held-out data"},
                               {"/options/adapter", "adapter to start from"},
                               {"/options/chat-template", "chat template"}};

class NeedCheck {
 public:
  NeedCheck(const Workspace& workspace, const std::string& name, const char* action)
      : workspace_(workspace), name_(name), folder_(workspace.path_of(name)), action_(action) {}

  // By the files' identity, since a disk may ignore letter case.
  bool holds(const Path& given) const {
    std::error_code absent;
    const Path whole = workspace_.root() / given;
    Path path = std::filesystem::canonical(last_of_run(whole).value_or(whole), absent);
    for (; path.has_relative_path(); path = path.parent_path()) {
      if (std::filesystem::equivalent(path, folder_, absent)) return true;
    }
    return false;
  }

  void check(const Path& user, const Json& object, std::span<const Need> needs) const {
    for (const auto& [pointer, role] : needs) {
      const Json given = string_at(object, pointer);
      if (given.is_null() || !holds(given.get<std::string>()) || holds(user)) continue;
      fail("{} is not {}, since {} needs {} as its {}", quote(name_), action_, shown(user),
           shown(given.get<std::string>()), role);
    }
  }

  void check_folder(const Path& folder) const {
    const Json record = object_at(folder / kRunRecordFile), note = object_at(folder / kRunLockFile);
    check(folder, object_at(folder / kAdapterConfigFile), kOfAnAdapter);
    check(folder, record, kOfARun);
    if (is_finished(saved_record(folder))) return;
    check(folder, note, kOfARun);
    check(folder, note, kToResume);
    if (is_plain_file(folder / kRunMetricsFile) && !is_finished(record)) check(folder, record, kToResume);
  }

 private:
  std::string shown(const Path& path) const {
    return quote(workspace_.name_of(path).value_or(path.string()));
  }

  const Workspace& workspace_;
  std::string name_;
  Path folder_;
  const char* action_;
};

}  // namespace

void refuse_if_needed(const Workspace& workspace, const JobQueue& queue, const std::string& name,
                      const char* action) {
  if (!is_plain_folder(workspace.path_of(name))) return;
  const NeedCheck needs(workspace, name, action);
  for (const std::string& model : workspace.own_models()) {
    if (needs.holds(model)) fail("{} is not {}, since it holds the server's own model", quote(name), action);
  }
  for (const QueuedJob& job : queue.jobs()) {
    const Path run = workspace.path_of(job.run);
    if (job.trains() && !queue.is_replaced(job) && !is_finished(saved_record(run)))
      needs.check(run, job.request, kOfARecipe);
  }
  // Unlike the catalogue's, this search has no limit, and looks into runs too.
  for (const auto& entry : std::filesystem::recursive_directory_iterator(
           workspace.root(), std::filesystem::directory_options::skip_permission_denied)) {
    std::error_code gone;
    if (entry.is_directory(gone)) needs.check_folder(entry);
  }
}

}  // namespace temper::web
