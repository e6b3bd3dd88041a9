#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/files.h"
#include "hub/names.h"

namespace temper {

// One model's part of the cache, in huggingface_hub's layout:
//
//   models--OWNER--NAME/blobs/ETAG              a file's bytes
//                       snapshots/COMMIT/FILE   a relative link to its blob
//                       .no_exist/COMMIT/FILE   empty: the commit has no such file
//                       refs/REVISION           the commit that a branch or tag last stood for
//   .locks/models--OWNER--NAME/ETAG.lock        held with flock while the blob is written and linked
class ModelCache {
 public:
  ModelCache(const Path& root, const ModelId& id);

  std::optional<std::string> commit() const;  // of the id's revision, where known
  void set_commit(const std::string& commit) const;

  Path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  bool has(const std::string& commit, const std::string& file) const;
  void link(const std::string& commit, const std::string& file, const std::string& etag) const;

  bool is_absent(const std::string& commit, const std::string& file) const;
  void mark_absent(const std::string& commit, const std::string& file) const;

  Path blob(const std::string& etag) const { return folder_ / "blobs" / etag; }
  Path lock_file(const std::string& etag) const { return locks_ / (etag + ".lock"); }

 private:
  Path folder_;
  Path locks_;
  std::string revision_;
};

// "OWNER/NAME", if `folder` is named as a model's folder in the cache.
std::optional<std::string> id_of_cache_folder(const Path& folder);

// BLOB.incomplete, which outlives a failure so that the download can go on from there.
class PartialBlob {
 public:
  explicit PartialBlob(const Path& blob);
  ~PartialBlob();
  PartialBlob(const PartialBlob&) = delete;
  PartialBlob& operator=(const PartialBlob&) = delete;

  int64_t size() const { return size_; }
  void append(std::string_view bytes);
  void clear();
  void commit();  // renames it to the blob

 private:
  Path blob_;
  Path path_;
  int descriptor_ = -1;
  int64_t size_ = 0;
};

}  // namespace temper
