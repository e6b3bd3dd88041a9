#include "hub/blob_store.h"

#include <unistd.h>

#include <chrono>

#include "base/error.h"
#include "base/integers.h"
#include "base/strings.h"
#include "hub/checksum.h"

namespace temper {
namespace {

// In a read-only cache nothing can be recorded, so a file that is hashed at all is hashed by every run.
constexpr int64_t kMaxHashedEachRun = 64 * kMiB;

int64_t size_of_blob(const Path& blob) { return static_cast<int64_t>(fs::file_size(blob)); }

std::optional<std::string> wrong_size(const Path& blob, int64_t wanted) {
  const int64_t found = size_of_blob(blob);
  if (found == wanted) return std::nullopt;
  return fmt::format("{} has {} bytes instead of {}", blob, found, wanted);
}

}  // namespace

std::unique_ptr<FileLock> BlobStore::lock(const std::string& etag) const {
  try {
    return std::make_unique<FileLock>(locks_ / (etag + ".lock"), "another program's download");
  } catch (const Error&) {
    return nullptr;
  }
}

bool BlobStore::can_record() const {
  std::error_code read_only;
  fs::create_directories(records_, read_only);
  return access(records_.c_str(), W_OK) == 0;
}

// "BYTES NANOSECONDS"
std::string BlobStore::state_of(const std::string& etag) const {
  const auto modified = fs::last_write_time(path(etag)).time_since_epoch();
  return fmt::format("{} {}", size_of_blob(path(etag)),
                     std::chrono::duration_cast<std::chrono::nanoseconds>(modified).count());
}

std::string BlobStore::record_of(const std::string& etag) const {
  const Path record = records_ / etag;
  return access(record.c_str(), R_OK) == 0 ? read_file(record, kKiB) : "";
}

bool BlobStore::has_passed(const std::string& etag) const { return record_of(etag) == state_of(etag); }

void BlobStore::mark_passed(const std::string& etag) const {
  damage_.erase(etag);
  if (has_passed(etag) || !can_record()) return;
  try {
    write_file(records_ / etag, state_of(etag));
  } catch (const Error&) {
    return;  // a full disk: the blob is sound, and the next run checks it again
  }
}

std::optional<std::string> BlobStore::check_hash(const std::string& etag, const std::string& name) const {
  if (has_passed(etag)) return std::nullopt;  // perhaps while we waited for the lock
  if (damage_.contains(etag)) return damage_.at(etag);
  const int64_t size = size_of_blob(path(etag));
  if (size > kMaxHashedEachRun && !can_record()) return std::nullopt;
  Checksum checksum(etag, size);
  if (!checksum.add_file(fileno(open_to_read(path(etag)).get()), size, name) || !checksum.matches())
    return damage_[etag] = fmt::format("{} does not have the hash that is its name", path(etag));
  mark_passed(etag);
  return std::nullopt;
}

std::optional<std::string> BlobStore::damage(const std::string& etag, const std::string& name) const {
  if (has_passed(etag)) return std::nullopt;
  if (damage_.contains(etag)) return damage_.at(etag);
  const std::string record = record_of(etag);
  if (const auto wanted = parse_count(record.substr(0, record.find(' ')))) {
    if (auto wrong = wrong_size(path(etag), *wanted)) return wrong;
  }
  if (!is_hash(etag)) return std::nullopt;
  const auto held = lock(etag);
  return check_hash(etag, name);
}

std::optional<std::string> BlobStore::damage(const RemoteFile& file) const {
  if (const auto wrong = wrong_size(path(file.etag), file.size)) return damage_[file.etag] = *wrong;
  if (!file.hash.empty()) return check_hash(file.etag, file.name);
  mark_passed(file.etag);
  return std::nullopt;
}

}  // namespace temper
