#include "hub/cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "base/error.h"
#include "base/integers.h"
#include "base/log.h"

namespace temper {
namespace {

namespace fs = std::filesystem;

}  // namespace

ModelCache::ModelCache(const Path& root, const ModelId& id)
    : folder_(root / fmt::format("models--{}--{}", id.owner, id.name)),
      locks_(root / ".locks" / folder_.filename()),
      revision_(id.revision) {}

std::optional<std::string> ModelCache::commit() const {
  if (is_commit(revision_)) return revision_;
  const Path ref = folder_ / "refs" / revision_;
  if (!fs::is_regular_file(ref)) return std::nullopt;
  const std::string commit(trim(read_file(ref, kKiB)));
  return is_commit(commit) ? std::optional(commit) : std::nullopt;
}

void ModelCache::set_commit(const std::string& commit) const {
  if (this->commit() == commit) return;  // a complete cache may be read-only
  const Path ref = folder_ / "refs" / revision_;
  make_folders(ref.parent_path());
  write_file(ref, commit);
}

bool ModelCache::has(const std::string& commit, const std::string& file) const {
  return fs::is_regular_file(snapshot(commit) / file);
}

void ModelCache::link(const std::string& commit, const std::string& file, const std::string& etag) const {
  if (has(commit, file)) return;  // another process linked it while we waited for the lock
  const Path path = snapshot(commit) / file;
  make_folders(path.parent_path());
  fs::remove(path);  // a link whose blob was deleted
  fs::create_symlink(blob(etag).lexically_relative(path.parent_path()), path);
}

bool ModelCache::is_absent(const std::string& commit, const std::string& file) const {
  return fs::exists(folder_ / ".no_exist" / commit / file);
}

void ModelCache::mark_absent(const std::string& commit, const std::string& file) const {
  close(open_or_create(folder_ / ".no_exist" / commit / file, O_WRONLY));
}

std::optional<std::string> id_of_cache_folder(const Path& folder) {
  constexpr std::string_view kPrefix = "models--";
  std::string name = folder.filename().string();
  const size_t dashes = name.find("--", kPrefix.size());
  if (!name.starts_with(kPrefix) || dashes == std::string::npos) return std::nullopt;
  return name.replace(dashes, 2, "/").substr(kPrefix.size());
}

PartialBlob::PartialBlob(const Path& blob)
    : blob_(blob),
      path_(blob.string() + ".incomplete"),
      descriptor_(open_or_create(path_, O_WRONLY | O_APPEND)),
      size_(lseek(descriptor_, 0, SEEK_END)) {}

PartialBlob::~PartialBlob() { close(descriptor_); }

void PartialBlob::append(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(descriptor_, bytes.data(), bytes.size());
    if (count < 0) fail("{}: cannot write: {}", path_.string(), std::strerror(errno));
    size_ += count;
    bytes.remove_prefix(count);
  }
}

void PartialBlob::clear() {
  fs::resize_file(path_, 0);
  size_ = 0;
}

void PartialBlob::commit() {
  if (fsync(descriptor_) != 0) fail("{}: cannot write: {}", path_.string(), std::strerror(errno));
  fs::rename(path_, blob_);
}

}  // namespace temper
