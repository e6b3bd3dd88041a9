#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/files.h"

namespace temper::web {

constexpr const char* kUploadFolder = "uploads";

// The only folder that the page reads and writes. A "name" is a path in it, such as "uploads/rows.csv", whose
// parts are neither hidden nor symbolic links. Whatever is refused is an Error.
class Workspace {
 public:
  // The folder need not exist yet. `own_models` lie anywhere, and were named on the command line.
  explicit Workspace(const Path& root, std::vector<std::string> own_models = {});

  const Path& root() const { return root_; }
  const std::vector<std::string>& own_models() const { return own_models_; }

  // The file need not exist.
  Path path_of(const std::string& name) const;
  // A file in the server's own hidden folder, .temper.
  Path state_file(const std::string& name) const;
  // The name of an absolute path that a run has recorded, if it leads into the workspace.
  std::optional<std::string> name_of(const Path& recorded) const;

  // input(), adapter() and model() give an argument for a child that runs in root(), having checked all that
  // it will read there.
  std::string input(const std::string& name) const;
  // As input(), but also takes RUN/last.
  std::string adapter(const std::string& name) const;
  // As adapter(), but also takes a Hugging Face id, or one of own_models(). An adapter's base is checked too.
  std::string model(const std::string& name) const;

 private:
  std::string base_model(const std::string& name) const;

  Path root_;
  std::vector<std::string> own_models_;
};

// RUN, if `path` is RUN/last, which is only a name.
std::optional<Path> last_of_run(const Path& path);

// A symbolic link is neither a plain file nor a plain folder.
bool is_plain_file(const Path& path);
bool is_plain_folder(const Path& path);

// In lower case, with its dot.
std::string lower_extension(const Path& file);
// "image/png" and so on by its name, or empty.
std::string image_type(const Path& file);

}  // namespace temper::web
