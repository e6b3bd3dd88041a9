#include "base/mapping_guard.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <mutex>

#include "base/digest.h"
#include "base/error_json.h"
#include "base/log_entry.h"

namespace temper {
namespace {

constexpr std::string_view kOverwritten =
    "the file was overwritten or cut short while in use; to replace one, rename a finished copy over it";

struct GuardedMapping {
  size_t bytes = 0;
  Path file;
  std::string log, output;  // what a fault writes; made beforehand, as a signal handler may not allocate
};

struct GuardedMappings {
  std::mutex mutex;
  std::map<uintptr_t, GuardedMapping> by_start;
  struct sigaction before{};

  const GuardedMapping* holding(const void* data) const {
    const auto address = reinterpret_cast<uintptr_t>(data);
    auto found = by_start.upper_bound(address);
    if (found == by_start.begin()) return nullptr;
    --found;
    return address - found->first < found->second.bytes ? &found->second : nullptr;
  }
};

// Never destroyed: a static object may hold a mapping.
GuardedMappings& guarded_mappings() {
  static auto* const mappings = new GuardedMappings;
  return *mappings;
}

// No thread reads a mapping while it holds the mutex, so the handler cannot deadlock on it. Other threads
// that fault block there until the process exits.
void on_bus_error(int signal, siginfo_t* info, void* /*context*/) {
  GuardedMappings& all = guarded_mappings();
  const std::scoped_lock lock(all.mutex);
  if (const GuardedMapping* mapping = all.holding(info->si_addr)) {
    std::ignore = write(STDERR_FILENO, mapping->log.data(), mapping->log.size());
    std::ignore = write(STDOUT_FILENO, mapping->output.data(), mapping->output.size());
    _exit(1);
  }
  sigaction(signal, &all.before, nullptr);
  std::raise(signal);
}

// A digest of 32 pieces of 64 KiB, evenly spread over the file.
std::string sample_of_file(const Path& path, int64_t bytes) {
  constexpr int64_t kPieces = 32;
  const File file = open_to_read(path);
  std::vector<char> buffer(1 << 16);
  const int64_t step = std::max<int64_t>(std::ssize(buffer), bytes / kPieces);
  std::string sample;
  for (int64_t at = 0; at < bytes && fseeko(file.get(), at, SEEK_SET) == 0; at += step)
    sample += read_chunk(file.get(), path, buffer);
  return digest(sample);
}

}  // namespace

void guard_mapping(std::string_view bytes, const Path& file) {
  GuardedMappings& all = guarded_mappings();
  static std::once_flag installed;
  std::call_once(installed, [&] {
    struct sigaction action{};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &all.before);
  });
  const Error error(fmt::format("{}: {}", file, kOverwritten));
  const std::scoped_lock lock(all.mutex);
  all.by_start[reinterpret_cast<uintptr_t>(bytes.data())] = {
      bytes.size(), file, LogEntry{LogLevel::kError, error.what()}.line() + "\n", failure_output(error)};
}

void unguard_mapping(std::string_view bytes) {
  GuardedMappings& all = guarded_mappings();
  const std::scoped_lock lock(all.mutex);
  all.by_start.erase(reinterpret_cast<uintptr_t>(bytes.data()));
}

void OverwriteWatch::add(const void* data, const std::shared_ptr<const void>& owner) {
  Path file;
  {
    GuardedMappings& all = guarded_mappings();
    const std::scoped_lock lock(all.mutex);
    const GuardedMapping* mapping = all.holding(data);
    if (mapping == nullptr) return;
    file = mapping->file;
  }
  Watched& watched = files_[file];
  if (!watched.owner.expired() || stat(file.c_str(), &watched.status) != 0) return;
  watched.owner = owner;
  watched.written = fs::last_write_time(file);
  watched.sample = sample_of_file(file, watched.status.st_size);
}

void OverwriteWatch::check() {
  for (auto& [file, watched] : files_) {
    std::error_code gone;
    const auto written = fs::last_write_time(file, gone);
    if (gone || written == watched.written || watched.owner.expired()) continue;
    struct stat now{};
    const bool same_file = stat(file.c_str(), &now) == 0 && now.st_dev == watched.status.st_dev &&
                           now.st_ino == watched.status.st_ino;
    if (same_file &&
        (now.st_size != watched.status.st_size || sample_of_file(file, now.st_size) != watched.sample))
      fail("{}: {}", file, kOverwritten);
    watched.written = written;
  }
}

}  // namespace temper
