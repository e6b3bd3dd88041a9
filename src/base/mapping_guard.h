#pragma once

#include <sys/stat.h>

#include <map>
#include <memory>

#include "base/files.h"

// A mapped file that another program writes to changes under its reader, and one that it cuts short gives
// SIGBUS. A file that is renamed over, or removed, does neither.
namespace temper {

// Between these calls, a SIGBUS in `bytes` ends the process with a line that names `file`, and status 1.
void guard_mapping(std::string_view bytes, const Path& file);
void unguard_mapping(std::string_view bytes);

// Notices when a file is overwritten while tensors are read straight from its mapping.
class OverwriteWatch {
 public:
  // Watches the MappedFile that holds `data`, if any does, for as long as `owner` keeps it mapped.
  void add(const void* data, const std::shared_ptr<const void>& owner);
  // Throws if a watched file has other contents. Costs one stat() for each file.
  void check();

 private:
  struct Watched {
    std::weak_ptr<const void> owner;
    struct stat status{};
    fs::file_time_type written;
    std::string sample;  // a digest, which tells an overwrite from a `touch`
  };

  std::map<Path, Watched> files_;
};

}  // namespace temper
