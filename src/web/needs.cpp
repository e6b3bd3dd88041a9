// What keeps the queue from deleting or replacing a folder.

#include <map>

#include "base/error.h"
#include "base/quote.h"
#include "base/strings.h"
#include "checkpoints/adapter.h"
#include "options/train_options.h"
#include "run/run_files.h"
#include "web/live_files.h"
#include "web/queue.h"

namespace temper::web {
namespace {

// What a message calls the path in one of a recipe's options.
std::string role_of(const Option& option) {
  static const std::map<std::string, std::string> kRoles{{"valid", "held-out data"},
                                                         {"adapter", "adapter to start from"}};
  return kRoles.contains(option.name) ? kRoles.at(option.name) : ascii_lower(option.label);
}

class NeedCheck {
 public:
  NeedCheck(const Workspace& workspace, const std::string& name, const char* action)
      : workspace_(workspace), name_(name), folder_(workspace.path_of(name)), action_(action) {}

  // By the files' identity, since a disk may ignore letter case.
  bool holds(const Path& given) const {
    std::error_code absent;
    const Path whole = workspace_.root() / given;
    Path path = fs::canonical(last_of_run(whole).value_or(whole), absent);
    for (; path.has_relative_path(); path = path.parent_path()) {
      if (is_same_file(path, folder_)) return true;
    }
    return false;
  }

  // `user` needs the file or folder `needed`, which may be empty.
  void check(const Path& user, const std::string& needed, std::string_view role) const {
    if (needed.empty() || !holds(needed) || holds(user)) return;
    fail("{} is not {}, since {} needs {} as its {}", quote(name_), action_, shown(user), shown(needed),
         role);
  }

  void check_key(const Path& user, const Json& object, const std::string& pointer,
                 std::string_view role) const {
    if (const Json needed = field_at(object, pointer.c_str(), &Json::is_string); !needed.is_null())
      check(user, needed.get<std::string>(), role);
  }

  void check_recipe(const Path& run, const Json& recipe) const {
    check_key(run, recipe, "/model", "model");
    check_key(run, recipe, "/data", "data");
    for (const Option& option : train_option_defaults()) {
      if (option.path != PathRole::kNone) check_key(run, recipe, "/options/" + option.name, role_of(option));
    }
  }

  void check_record(const Path& run, const RunRecord& record, bool may_resume) const {
    check(run, record.base.model, "base");
    check(run, record.data.file, "data");
    check(run, record.data.valid_file, "held-out data");
    if (!may_resume) return;
    check(run, record.options.adapter, "adapter to start from");
    check(run, record.base.helper, "helper adapter");
  }

  void check_folder(const Path& folder) const {
    const Json adapter = object_at(folder / kAdapterConfigFile);
    for (const char* key : {"/base_model_name_or_path", "/model"})  // PEFT's and mlx-lm's
      check_key(folder, adapter, key, "base");
    const RunRecord record = record_at(folder / kRunRecordFile);
    check_record(
        folder, record,
        !record.finished && is_plain_file(folder / kRunMetricsFile) && !saved_record(folder).finished);
    if (!saved_record(folder).finished) check_record(folder, record_at(folder / kRunLockFile), true);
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

void JobQueue::refuse_if_needed(const std::string& name, const char* action) const {
  if (!is_plain_folder(workspace_.path_of(name))) return;
  const NeedCheck needs(workspace_, name, action);
  for (const std::string& model : workspace_.own_models()) {
    if (needs.holds(model)) fail("{} is not {}, since it holds the server's own model", quote(name), action);
  }
  for (const QueuedJob& job : jobs()) {
    const Path run = workspace_.path_of(job.run);
    if (job.trains() && !is_replaced(job) && !saved_record(run).finished)
      needs.check_recipe(run, job.request);
  }
  // Unlike the catalogue's, this search has no limit, and looks into runs too.
  for (const auto& entry :
       fs::recursive_directory_iterator(workspace_.root(), fs::directory_options::skip_permission_denied)) {
    std::error_code gone;
    if (entry.is_directory(gone)) needs.check_folder(entry);
  }
}

}  // namespace temper::web
