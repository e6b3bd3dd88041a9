#include "web/locks.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#ifdef __APPLE__
#include <libproc.h>
#endif

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <fstream>

#include "web/catalogue.h"
#include "web/process.h"

namespace temper::web {
namespace {

#ifdef __APPLE__

// macOS does not say who has an flock. Only its holder has the file open for writing.
bool has_open_to_write(pid_t pid, const struct stat& file) {
  std::vector<proc_fdinfo> descriptors(4096);
  const int bytes =
      proc_pidinfo(pid, PROC_PIDLISTFDS, 0, descriptors.data(), descriptors.size() * sizeof(proc_fdinfo));
  for (int i = 0; i < bytes / static_cast<int>(sizeof(proc_fdinfo)); ++i) {
    vnode_fdinfo info{};
    if (descriptors[i].proc_fdtype == PROX_FDTYPE_VNODE &&
        proc_pidfdinfo(pid, descriptors[i].proc_fd, PROC_PIDFDVNODEINFO, &info, sizeof info) > 0 &&
        info.pvi.vi_stat.vst_ino == file.st_ino &&
        info.pvi.vi_stat.vst_dev == static_cast<uint32_t>(file.st_dev) &&
        (info.pfi.fi_openflags & FWRITE) != 0)
      return true;
  }
  return false;
}

std::vector<pid_t> holders_of(const struct stat& file) {
  std::vector<pid_t> pids(100000);
  pids.resize(std::max(proc_listallpids(pids.data(), pids.size() * sizeof(pid_t)), 0));
  std::erase_if(pids, [&](pid_t pid) { return !has_open_to_write(pid, file); });
  return pids;
}

#else

// The kernel lists a descriptor's locks, as in "lock: 1: FLOCK ADVISORY WRITE ...".
bool has_exclusive_lock(const Path& description) {
  std::ifstream lines(description);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("lock:") && line.find(" WRITE ") != std::string::npos) return true;
  }
  return false;
}

std::vector<pid_t> holders_of(const struct stat& file) {
  std::vector<pid_t> pids;
  for (const Path& process : listed_entries("/proc")) {
    const auto pid = static_cast<pid_t>(std::strtol(process.filename().c_str(), nullptr, 10));
    if (pid <= 0) continue;
    for (const Path& descriptor : listed_entries(process / "fd")) {
      struct stat opened{};
      if (has_exclusive_lock(process / "fdinfo" / descriptor.filename()) &&
          stat(descriptor.c_str(), &opened) == 0 && opened.st_ino == file.st_ino &&
          opened.st_dev == file.st_dev) {
        pids.push_back(pid);
        break;
      }
    }
  }
  return pids;
}

#endif

}  // namespace

bool is_locked(const Path& file) {
  const Descriptor opened(open(file.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
  if (opened.get() < 0) return false;
  if (flock(opened.get(), LOCK_SH | LOCK_NB) != 0) return errno == EWOULDBLOCK;
  flock(opened.get(), LOCK_UN);  // closing would not do, while a child that is being spawned has a copy
  return false;
}

bool terminate_holders(const Path& file) {
  struct stat status{};
  if (lstat(file.c_str(), &status) != 0) return false;
  bool reached = false;
  for (const pid_t pid : holders_of(status)) reached |= pid != getpid() && kill(pid, SIGTERM) == 0;
  return reached;
}

}  // namespace temper::web
