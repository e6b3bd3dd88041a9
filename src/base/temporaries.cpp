#include "base/temporaries.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <functional>

#include "base/digest.h"

namespace temper {
namespace {

// On Lustre and some NFS, a flock does not reach other machines. So their temporaries must also be this old.
constexpr std::chrono::hours kLifeOnAnotherMachine{24};

const std::string& suffix_of_this_machine() {
  static const std::string suffix = [] {
    std::array<char, 256> name{};
    gethostname(name.data(), name.size() - 1);
    return fmt::format(".temper-{}.tmp", digest(name.data()).substr(0, 6));
  }();
  return suffix;
}

// `create` gives a descriptor, or -1 with errno set.
Temporary make_temporary(const Path& target, const std::function<int(const char*)>& create) {
  static std::atomic<int> serial = 0;
  for (;;) {
    const Path path = fmt::format("{}.{}-{}{}", target, getpid(), serial++, suffix_of_this_machine());
    const int descriptor = create(path.c_str());
    if (descriptor < 0 && errno == EEXIST) continue;
    if (descriptor < 0) fail_on(target, "write");
    flock(descriptor, LOCK_EX);  // where there are no locks, nothing is taken for abandoned either
    // Until it was locked, another process may have removed it.
    if (access(path.c_str(), F_OK) == 0) return {path, descriptor};
    close(descriptor);
  }
}

}  // namespace

Temporary make_temporary_file(const Path& target) {
  return make_temporary(
      target, [](const char* path) { return open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666); });
}

Temporary make_temporary_folder(const Path& target) {
  return make_temporary(target, [](const char* path) {
    if (mkdir(path, 0777) != 0) return -1;
    const int descriptor = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor < 0 && errno == ENOENT) errno = EEXIST;  // removed as abandoned: another name will do
    return descriptor;
  });
}

void remove_abandoned_temporaries(const Path& folder) {
  const auto oldest = fs::file_time_type::clock::now() - kLifeOnAnotherMachine;
  std::error_code ignored;
  for (const Path& path : entries_of(folder)) {
    if (fnmatch("*.[0-9]*-[0-9]*.temper-??????.tmp", path.filename().c_str(), 0) != 0) continue;
    if (!path.native().ends_with(suffix_of_this_machine()) && fs::last_write_time(path, ignored) > oldest)
      continue;
    const int descriptor = open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (descriptor < 0) continue;
    if (flock(descriptor, LOCK_SH | LOCK_NB) == 0) fs::remove_all(path, ignored);
    close(descriptor);
  }
}

}  // namespace temper
