#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "base/files.h"
#include "hub/names.h"

namespace temper {

// One model's blobs, and what is known of their soundness. A blob that has passed gets a record of its size
// and modification time, and is hashed again only when those change. `name` is a file's, for messages.
class BlobStore {
 public:
  BlobStore(Path blobs, Path records, Path locks)
      : blobs_(std::move(blobs)), records_(std::move(records)), locks_(std::move(locks)) {}

  Path path(const std::string& etag) const { return blobs_ / etag; }

  // Null where there are no locks to be had. A lock saves work, and nothing depends on it.
  std::unique_ptr<FileLock> lock(const std::string& etag) const;

  // What is wrong with a blob that exists, as far as the cache alone can tell.
  std::optional<std::string> damage(const std::string& etag, const std::string& name) const;
  // What is wrong with the blob, by what the hub says of the file. The caller holds the lock.
  std::optional<std::string> damage(const RemoteFile& file) const;

  bool has_passed(const std::string& etag) const;
  void mark_passed(const std::string& etag) const;

 private:
  bool can_record() const;
  std::string record_of(const std::string& etag) const;
  std::string state_of(const std::string& etag) const;
  std::optional<std::string> check_hash(const std::string& etag, const std::string& name) const;

  Path blobs_;
  Path records_;
  Path locks_;
  mutable std::map<std::string, std::string> damage_;  // by ETag, as found so far
};

}  // namespace temper
