#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "quant/type_choices.h"

namespace temper {

// Where an export goes: a model's or an adapter's folder, or a GGUF file with a Modelfile beside it.
class Destination {
 public:
  // Throws if something is in the way.
  Destination(const Path& output, const ExportFormat& format, bool overwrite);

  // Throws if the export would replace `base` or `adapter`, from which it is made.
  void refuse_to_replace(const Path& base, const std::optional<Path>& adapter) const;

  Path folder() const;
  std::string main_entry() const;  // in that folder: the GGUF file, or the configuration
  std::string modelfile_name() const;
  std::string template_name() const;  // beside an adapter
  // The entries of an earlier export that are there now. Throws if any may not be replaced.
  std::vector<std::string> entries_to_replace() const;

 private:
  std::vector<std::string> folder_entries() const;

  Path output_;
  ExportFormat format_;
  bool overwrite_;
};

}  // namespace temper
