#pragma once

#include <string>
#include <vector>

#include "base/files.h"

namespace temper {

// Where an export goes: a model's folder, or a GGUF file with a Modelfile beside it.
class Destination {
 public:
  // Throws if something is in the way.
  Destination(const Path& output, bool is_folder, bool overwrite);

  // Throws if the export would replace `base`, from which it is made.
  void refuse_to_replace(const Path& base) const;

  Path folder() const;
  std::string main_entry() const;  // in that folder: the GGUF file, or config.json
  std::string modelfile_name() const;
  std::string template_name() const { return main_entry() + ".jinja"; }  // beside a GGUF adapter
  // The entries of an earlier export that are there now. Throws if any may not be replaced.
  std::vector<std::string> entries_to_replace() const;

 private:
  std::vector<std::string> model_entries() const;

  Path output_;
  bool is_folder_;
  bool overwrite_;
};

}  // namespace temper
