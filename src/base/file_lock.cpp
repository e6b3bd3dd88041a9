#include "base/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "base/log.h"

namespace temper {
namespace {

// 0, or the error number.
int take_lock(int descriptor, const Path& file, std::string_view holder) {
  if (flock(descriptor, LOCK_EX | LOCK_NB) == 0) return 0;
  if (errno != EWOULDBLOCK) return errno;
  if (!holder.empty()) show_progress(fmt::format("waiting for {}, which holds {}", holder, file), true);
  return flock(descriptor, LOCK_EX) == 0 ? 0 : errno;
}

}  // namespace

FileLock::FileLock(const Path& file, std::string_view holder) {
  for (;;) {
    descriptor_ = open_or_create(file, O_RDWR);
    const int error = take_lock(descriptor_, file, holder);
    // Python's filelock may delete the file as it lets go, and a lock on a deleted file excludes nobody.
    struct stat status{};
    if (error == 0 && (fstat(descriptor_, &status) != 0 || status.st_nlink > 0)) return;
    close(descriptor_);
    if (error != 0) fail_on(file, "lock", error);
  }
}

FileLock::~FileLock() { close(descriptor_); }

}  // namespace temper
