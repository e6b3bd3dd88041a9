#include "web/workspace.h"

#include <algorithm>

#include "base/error.h"
#include "base/quote.h"
#include "base/strings.h"
#include "checkpoints/adapter.h"
#include "hub/names.h"
#include "options/job_file.h"
#include "run/run_files.h"

namespace temper::web {
namespace {

constexpr size_t kMaxNameBytes = 1024;
constexpr size_t kMaxPartBytes = 200;  // which leaves room for the suffix of a temporary file

fs::file_type type_of(const Path& path) {
  std::error_code ignored;
  return fs::symlink_status(path, ignored).type();
}

void refuse_special(const Path& path, const Path& root) {
  using enum fs::file_type;
  if (const fs::file_type type = type_of(path); type != regular && type != directory && type != not_found) {
    fail("{} is {}", quote(path.lexically_relative(root).string()),
         type == symlink ? "a symbolic link, which the page does not follow"
                         : "not a readable file or folder");
  }
}

}  // namespace

Workspace::Workspace(const Path& root, std::vector<std::string> own_models)
    : root_(fs::weakly_canonical(fs::absolute(root))), own_models_(std::move(own_models)) {
  if (!root_.has_filename()) root_ = root_.parent_path();
}

Path Workspace::path_of(const std::string& name) const {
  if (name.empty()) fail("a name is empty");
  if (name.size() > kMaxNameBytes) fail("a name is longer than {} bytes", kMaxNameBytes);
  if (std::any_of(name.begin(), name.end(), [](unsigned char c) { return c < ' ' || c == 0x7f; }))
    fail("{}: a name cannot hold control characters", quote(name));
  Path path = root_;
  for (const Path& part : Path(name)) {
    if (part == "/" || part == "..") fail("{} is outside the workspace, {}", quote(name), root_);
    if (part.empty() || part.native().starts_with('.') || part.native().size() > kMaxPartBytes)
      fail("{}: each part of a name must have 1 to {} bytes, and not start with a dot", quote(name),
           kMaxPartBytes);
    refuse_special(path /= part, root_);
  }
  if (name.find("//") != std::string::npos) fail("{}: a slash is doubled", quote(name));
  return path;
}

Path Workspace::state_file(const std::string& name) const {
  const Path folder = root_ / ".temper";
  refuse_special(folder, root_);
  refuse_special(folder / name, root_);
  return folder / name;
}

std::optional<std::string> Workspace::name_of(const Path& recorded) const {
  std::error_code error;
  Path relative = fs::weakly_canonical(root_ / recorded, error).lexically_relative(root_);
  if (!relative.has_filename()) relative = relative.parent_path();
  if (error || relative.empty() || relative.native().starts_with('.')) return std::nullopt;
  return relative.string();
}

std::string Workspace::input(const std::string& name) const {
  const Path path = path_of(name);
  if (type_of(path) == fs::file_type::not_found) fail("{} is not in the workspace, {}", quote(name), root_);
  if (is_plain_folder(path)) {
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(path))
      refuse_special(entry.path(), root_);
  }
  return "./" + name;  // so that it is neither a flag nor a command
}

std::string Workspace::adapter(const std::string& name) const {
  return last_of_run(path_of(name)) && name != "last" ? input(Path(name).parent_path().string()) + "/last"
                                                      : input(name);
}

std::string Workspace::base_model(const std::string& name) const {
  if (std::find(own_models_.begin(), own_models_.end(), name) != own_models_.end()) return name;
  const Path path = path_of(name);
  if (is_job_file(path)) fail("{}: the page does not run job files", quote(name));
  const bool is_id = type_of(path) == fs::file_type::not_found && !last_of_run(path) && parse_model_id(name);
  return is_id ? name : adapter(name);
}

std::string Workspace::model(const std::string& name) const {
  std::string argument = base_model(name);
  if (!argument.starts_with("./")) return argument;
  const Path folder = last_of_run(root_ / name).value_or(root_ / name);
  for (const Path& meant : {folder, folder / kRunBestFolder}) {
    if (!is_plain_file(meant / kAdapterConfigFile)) continue;
    naming(fmt::format("the base of {}", quote(name)), [&] {
      const std::string base = base_of_adapter(meant);
      base_model(Path(base).is_absolute() ? name_of(base).value_or(base) : base);
    });
  }
  return argument;
}

std::optional<Path> last_of_run(const Path& path) {
  const bool is_name = path.filename() == "last" && type_of(path) == fs::file_type::not_found;
  return is_name && is_plain_file(path.parent_path() / kRunRecordFile) ? std::optional(path.parent_path())
                                                                       : std::nullopt;
}

bool is_plain_file(const Path& path) { return type_of(path) == fs::file_type::regular; }

bool is_plain_folder(const Path& path) { return type_of(path) == fs::file_type::directory; }

std::string lower_extension(const Path& file) { return ascii_lower(file.extension().string()); }

std::string image_type(const Path& file) {
  const std::string extension = lower_extension(file);
  if (extension == ".png" || extension == ".webp") return "image/" + extension.substr(1);
  const bool is_jpeg =
      extension == ".jpg" || extension == ".jpeg" || extension == ".jpe" || extension == ".jfif";
  return is_jpeg ? "image/jpeg" : "";
}

}  // namespace temper::web
