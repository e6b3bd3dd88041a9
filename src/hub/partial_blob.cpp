#include "hub/partial_blob.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <random>
#include <utility>

#include "base/error.h"

namespace temper {
namespace {

constexpr const char* kIncomplete = ".incomplete";
constexpr const char* kWriterMark = ".temper-";

// huggingface_hub's BLOB.RANDOM.incomplete is not among them: it may have holes, and its writer needs it.
std::vector<Path> leftovers_of(const Path& blob) {
  std::vector<Path> files = entries_of(blob.parent_path());
  std::erase_if(files, [&](const Path& file) {
    return file != blob.string() + kIncomplete && !file.string().starts_with(blob.string() + kWriterMark);
  });
  return files;
}

Path name_for_one_writer(const Path& blob) {
  std::random_device random;  // machines may have the same process ids
  return fmt::format("{}{}{:08x}{:08x}{}", blob, kWriterMark, random(), random(), kIncomplete);
}

}  // namespace

PartialBlob::PartialBlob(Path blob, RemoteFile file, Start start)
    : blob_(std::move(blob)),
      file_(std::move(file)),
      path_(name_for_one_writer(blob_)),
      checksum_(file_.hash, file_.size) {
  if (start == Start::kFromLeftover) claim_leftover();
  descriptor_ = open_or_create(path_, O_RDWR);
  size_ = lseek(descriptor_, 0, SEEK_END);
  // Without a hash, nothing shows that a leftover of the full size is the file.
  const bool usable = size_ < file_.size || (size_ == file_.size && !file_.hash.empty());
  if (!usable || !checksum_.add_file(descriptor_, size_, file_.name)) clear();
}

PartialBlob::~PartialBlob() {
  close(descriptor_);
  if (size_ > 0) std::rename(path_.c_str(), (blob_.string() + kIncomplete).c_str());
  std::remove(path_.c_str());
}

void PartialBlob::claim_leftover() const {
  Path longest;
  uintmax_t most = 0;
  for (const Path& file : leftovers_of(blob_)) {
    std::error_code gone;
    const uintmax_t size = fs::file_size(file, gone);
    if (gone || size <= most || access(file.c_str(), R_OK | W_OK) != 0) continue;
    longest = file;
    most = size;
  }
  if (most > 0) std::rename(longest.c_str(), path_.c_str());  // if another was quicker, ours starts empty
}

void PartialBlob::require_ours() const {
  if (access(path_.c_str(), F_OK) != 0 && (errno == ENOENT || errno == ESTALE)) throw TakenOver();
}

void PartialBlob::fail_to_write() const {
  const int code = errno;
  if (code == ESTALE) throw TakenOver();  // NFS, for a file that another machine has removed
  require_ours();
  fail("{}: cannot write: {}", blob_, std::strerror(code));
}

void PartialBlob::append(std::string_view bytes) {
  require_ours();
  checksum_.add(bytes);
  while (!bytes.empty()) {
    const ssize_t count = pwrite(descriptor_, bytes.data(), bytes.size(), size_);
    if (count < 0) fail_to_write();
    size_ += count;
    bytes.remove_prefix(count);
  }
}

void PartialBlob::clear() {
  close(std::exchange(descriptor_, -1));
  std::remove(path_.c_str());
  size_ = 0;
  checksum_ = Checksum(file_.hash, file_.size);
  descriptor_ = open_or_create(path_, O_RDWR);
}

bool PartialBlob::commit() {
  // The size on disk shows a program that still appends to what was BLOB.incomplete.
  if (!checksum_.matches() || lseek(descriptor_, 0, SEEK_END) != file_.size) {
    clear();
    return false;
  }
  if (fsync(descriptor_) != 0 || std::rename(path_.c_str(), blob_.c_str()) != 0) fail_to_write();
  for (const Path& file : leftovers_of(blob_)) std::remove(file.c_str());
  return true;
}

}  // namespace temper
