#include "base/files.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "base/mapping_guard.h"
#include "base/temporaries.h"

namespace temper {
namespace {

// Abandoned temporaries are looked for once in a folder, however many files are written there.
bool is_first_write_in(const Path& folder) {
  static std::mutex mutex;
  static std::set<Path> written;
  const std::scoped_lock lock(mutex);
  return written.insert(folder).second;
}

}  // namespace

void fail_on(const Path& path, std::string_view action, int code) {
  fail(code == ENOENT ? ErrorCode::kNotFound : ErrorCode::kFailed, "{}: cannot {}: {}", path.string(), action,
       std::strerror(code));
}

File open_to_read(const Path& path) {
  File file(std::fopen(path.c_str(), "rb"), std::fclose);
  if (!file) fail_on(path, "open");
  return file;
}

std::string_view read_chunk(std::FILE* stream, const Path& name, std::span<char> buffer) {
  const size_t count = std::fread(buffer.data(), 1, buffer.size(), stream);
  if (std::ferror(stream) != 0) fail_on(name, "read");
  return {buffer.data(), count};
}

std::string read_file(const Path& path, int64_t max_bytes) {
  return read_stream(open_to_read(path).get(), path, max_bytes);
}

std::string read_stream(std::FILE* stream, const Path& name, int64_t max_bytes) {
  std::string bytes;
  std::array<char, 1 << 16> chunk{};
  for (std::string_view part; !(part = read_chunk(stream, name, chunk)).empty();) {
    bytes += part;
    if (std::ssize(bytes) > max_bytes) fail("{}: larger than the limit of {}", name, format_bytes(max_bytes));
  }
  return bytes;
}

MappedFile::MappedFile(const Path& path) {
  const File file = open_to_read(path);
  struct stat status{};
  if (fstat(fileno(file.get()), &status) != 0) fail_on(path, "read");
  if (!S_ISREG(status.st_mode)) fail("{}: expected a file, found a folder or a pipe", path);
  if (status.st_size == 0) return;
  void* address = mmap(nullptr, status.st_size, PROT_READ, MAP_PRIVATE, fileno(file.get()), 0);
  if (address == MAP_FAILED) fail_on(path, "map");
  data_ = static_cast<char*>(address);
  size_ = status.st_size;
  guard_mapping(bytes(), path);
}

MappedFile::~MappedFile() {
  if (data_ == nullptr) return;
  unguard_mapping(bytes());
  munmap(data_, size_);
}

AtomicFile::AtomicFile(Path path) : path_(std::move(path)) {
  const Path folder = path_.has_parent_path() ? path_.parent_path() : ".";
  if (is_first_write_in(folder)) remove_abandoned_temporaries(folder);
  const Temporary temporary = make_temporary_file(path_);
  temporary_ = temporary.path;
  file_ = fdopen(temporary.descriptor, "wb");
  if (file_ == nullptr) throw std::bad_alloc();
}

AtomicFile::~AtomicFile() {
  std::fclose(file_);
  std::remove(temporary_.c_str());
}

void AtomicFile::write(std::string_view bytes) {
  if (!bytes.empty() && std::fwrite(bytes.data(), 1, bytes.size(), file_) != bytes.size())
    fail_on(path_, "write");
}

void AtomicFile::commit() {
  if (std::fflush(file_) != 0 || fsync(fileno(file_)) != 0) fail_on(path_, "write");
  if (std::rename(temporary_.c_str(), path_.c_str()) != 0) fail_on(path_, "write");
}

bool AtomicFile::is_temporary(const Path& path) {
  return fnmatch("*.[0-9]*-[0-9]*.tmp", path.filename().c_str(), 0) == 0;
}

void write_file(const Path& path, std::string_view bytes) {
  AtomicFile file(path);
  file.write(bytes);
  file.commit();
}

void make_folders(const Path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (error) fail_on(path, "create the folder", error.value());
}

int open_or_create(const Path& file, int flags) {
  make_folders(file.parent_path());
  const int descriptor = open(file.c_str(), flags | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor < 0) fail_on(file, "write");
  return descriptor;
}

bool path_exists(const Path& path) { return access(path.c_str(), F_OK) == 0; }

bool is_file(const Path& path) {
  std::error_code absent;
  return fs::is_regular_file(path, absent);
}

bool is_folder(const Path& path) {
  std::error_code absent;
  return fs::is_directory(path, absent);
}

bool is_same_file(const Path& a, const Path& b) {
  std::error_code absent;
  return fs::equivalent(a, b, absent);
}

bool is_present(const Path& path) {
  std::error_code unreadable;
  return fs::symlink_status(path, unreadable).type() != fs::file_type::not_found;
}

std::vector<Path> entries_of(const Path& folder) {
  std::vector<Path> entries;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error))
    entries.push_back(entry->path());
  std::sort(entries.begin(), entries.end());
  return entries;
}

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

Path user_cache_folder() {
  if (const auto folder = environment("XDG_CACHE_HOME")) return *folder;
  if (const auto home = environment("HOME")) return Path(*home) / ".cache";
  fail("no folder for caches: set HOME or XDG_CACHE_HOME");
}

}  // namespace temper
