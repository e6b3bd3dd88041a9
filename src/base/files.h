#pragma once

#include <fmt/format.h>

#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// Every failure here is an Error that names the file.
#include "base/non_copyable.h"

namespace temper {

namespace fs = std::filesystem;
using Path = fs::path;

// "PATH: cannot ACTION: REASON", for an error number.
[[noreturn]] void fail_on(const Path& path, std::string_view action, int code = errno);

// Reads a whole file or pipe, and refuses one of more than `max_bytes`.
std::string read_file(const Path& path, int64_t max_bytes);
std::string read_stream(std::FILE* stream, const Path& name, int64_t max_bytes);

// A file's bytes, mapped read-only.
class MappedFile : NonCopyable {
 public:
  explicit MappedFile(const Path& path);
  ~MappedFile();

  std::string_view bytes() const { return {data_, size_}; }

 private:
  char* data_ = nullptr;
  size_t size_ = 0;
};

// Writes under a temporary name. `path` is untouched until commit() renames the finished file over it.
class AtomicFile : NonCopyable {
 public:
  explicit AtomicFile(Path path);
  ~AtomicFile();

  void write(std::string_view bytes);
  void commit();

  // Whether `path` is named as one of the temporary files, which stay behind if the process is killed.
  static bool is_temporary(const Path& path);

 private:
  Path path_;
  Path temporary_;
  std::FILE* file_ = nullptr;
};

void write_file(const Path& path, std::string_view bytes);  // through an AtomicFile
void make_folders(const Path& path);

// Returns a descriptor, which the caller closes. `flags` are open()'s. Missing folders are created.
int open_or_create(const Path& file, int flags);

// These four follow symbolic links and never throw: a path that cannot be examined counts as absent.
bool path_exists(const Path& path);
bool is_file(const Path& path);
bool is_folder(const Path& path);
bool is_same_file(const Path& a, const Path& b);
// True also of a broken link or a path that cannot be examined, so that opening it reports the reason.
bool is_present(const Path& path);

// A folder's entries in alphabetical order. A folder that is absent or cannot be read has none.
std::vector<Path> entries_of(const Path& folder);

// The value of an environment variable that is set and not empty.
std::optional<std::string> environment(const char* name);

// $XDG_CACHE_HOME, or ~/.cache.
Path user_cache_folder();

// Reading a file or pipe a part at a time. Every failure is an Error that names the file.
using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

File open_to_read(const Path& path);

// The next bytes, in `buffer`. They fill it unless the stream ends.
std::string_view read_chunk(std::FILE* stream, const Path& name, std::span<char> buffer);

// An exclusive flock on `file`, which is made if need be. The system releases it when its process dies.
class FileLock : NonCopyable {
 public:
  // Blocks until the lock is free. A wait is logged as one for `holder`, unless `holder` is empty.
  explicit FileLock(const Path& file, std::string_view holder = "");
  ~FileLock();

 private:
  int descriptor_ = -1;
};

}  // namespace temper

// A path in a message is its text, without quotes.
template <>
struct fmt::formatter<temper::Path> : fmt::formatter<fmt::string_view> {
  auto format(const temper::Path& path, fmt::format_context& context) const {
    return fmt::formatter<fmt::string_view>::format(path.native(), context);
  }
};
