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

// Notices when the file of a tensor that is used where it lies is overwritten.
class OverwriteWatch {
 public:
  // Nothing, unless `data` lies in a MappedFile, which `owner` keeps mapped.
  void add(const void* data, const std::shared_ptr<const void>& owner);
  // An Error if a file that is still mapped has other contents. It takes a stat() of each.
  void check();

 private:
  struct Watched {
    std::weak_ptr<const void> owner;
    struct stat status{};
    std::filesystem::file_time_type written;
    std::string sample;  // a digest, which tells an overwrite from a `touch`
  };

  std::map<Path, Watched> files_;
};

}  // namespace temper
