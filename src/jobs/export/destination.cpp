#include "jobs/export/destination.h"

#include "base/error.h"
#include "checkpoints/mlx_adapter.h"
#include "formats/gguf/gguf.h"
#include "jobs/export/staging.h"
#include "jobs/export/usage.h"
#include "jobs/export/writers.h"
#include "text/files/file_names.h"

namespace temper {

Destination::Destination(const Path& output, const ExportFormat& format, bool overwrite)
    : output_(output), format_(format), overwrite_(overwrite) {
  if (!format.is_folder && (!output.has_filename() || fs::is_directory(output)))
    fail("{}: expected a file's name, such as {}, found a folder", output, output / "model.gguf");
  if (!format.is_folder && !fits_in_modelfile(main_entry()))
    fail("{:?}: a Modelfile cannot refer to a file of this name; choose another", output);
  entries_to_replace();
}

void Destination::refuse_to_replace(const Path& base, const std::optional<Path>& adapter) const {
  if (format_.is_adapter && adapter && is_same_file(*adapter, output_))
    fail("{}: this is the adapter; choose another output", output_);
  for (const Path& part : gguf_parts(base)) {  // a folder is its own one part
    if (is_same_file(part, output_)) fail("{}: this is the base model; choose another output", output_);
  }
}

Path Destination::folder() const {
  if (format_.is_folder) return output_;
  return output_.has_parent_path() ? output_.parent_path() : ".";
}

std::string Destination::main_entry() const {
  if (!format_.is_folder) return output_.filename().string();
  return format_.is_adapter ? kAdapterConfigFile : "config.json";
}

std::string Destination::template_name() const {
  return format_.is_folder ? kTemplateFile : main_entry() + ".jinja";
}

std::string Destination::modelfile_name() const {
  return (output_.extension() == ".gguf" ? output_.stem() : output_.filename()).string() + ".Modelfile";
}

std::vector<std::string> Destination::folder_entries() const {
  if (!fs::exists(fs::symlink_status(output_))) return {};
  if (!fs::is_directory(output_)) {
    fail("{}: {} is a folder, but this is a file; choose another output", output_,
         format_.is_adapter ? "mlx-lm's adapter" : "a merged model");
  }
  std::vector<std::string> names = names_in(output_);
  // Hidden entries stay: .git, Finder's .DS_Store, and what a killed export has left.
  std::erase_if(names, [](const std::string& name) { return name.starts_with('.'); });
  for (const std::string& name : names) {
    const bool is_adapters =
        name == main_entry() || name == kMlxAdapterWeightsFile || name == template_name();
    if (format_.is_adapter ? !is_adapters : !is_model_folder_entry(name))
      fail("{}: this holds {:?}, which is no part of an export; choose another output", output_, name);
  }
  if (!names.empty() && !overwrite_)
    fail("{}: this holds {} already; give --overwrite to replace it", output_,
         format_.is_adapter ? "an adapter" : "a model");
  return names;
}

std::vector<std::string> Destination::entries_to_replace() const {
  if (format_.is_folder) return folder_entries();
  std::vector<std::string> names;
  for (const std::string& name : {main_entry(), modelfile_name(), template_name()}) {
    const Path path = output_.parent_path() / name;
    const fs::file_status status = fs::symlink_status(path);
    if (!fs::exists(status)) continue;
    if (!fs::is_regular_file(status) && !fs::is_symlink(status))
      fail("{}: this is not a plain file; choose another output", path);
    if (!overwrite_) fail("{}: this exists already; give --overwrite to replace it", path);
    names.push_back(name);
  }
  return names;
}

}  // namespace temper
