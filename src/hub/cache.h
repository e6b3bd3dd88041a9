#pragma once

#include <optional>
#include <set>
#include <string>

#include "base/files.h"
#include "hub/blob_store.h"
#include "hub/names.h"

namespace temper {

// One model's part of the cache, in huggingface_hub's layout:
//
//   models--OWNER--NAME/blobs/ETAG              a file's bytes
//                       snapshots/COMMIT/FILE   a relative link to its blob
//                       .no_exist/COMMIT/FILE   empty: the commit has no such file
//                       refs/REVISION           the commit that a branch or tag last stood for
//                       trees/COMMIT.json       the commit's files, if `hf download` has listed them
//   .locks/models--OWNER--NAME/ETAG.lock        held with flock while the blob is written and linked
//
// Temper's own files lie in the model's folder .temper:
//
//   checked/ETAG             BlobStore's record
//   gguf/COMMIT              the name of a GGUF model that is the commit's only weights
//   not-served/COMMIT/FILE   empty: a mirror had no such file when it was last asked
//   replaced/ETAG            what a small blob held before it was fetched again
class ModelCache {
 public:
  ModelCache(const Path& root, const ModelId& id);

  std::optional<std::string> commit() const;  // of the id's revision, where known
  void set_commit(const std::string& commit) const;

  Path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  bool has(const std::string& commit, const std::string& file) const;
  void link(const std::string& commit, const std::string& file, const std::string& etag) const;
  // The ETag of the blob that a file links to. Nothing for a file that is no such link, which is not checked.
  std::optional<std::string> etag_of(const std::string& commit, const std::string& file) const;
  // What is wrong with a file that is there.
  std::optional<std::string> damage(const std::string& commit, const std::string& file) const;

  bool is_absent(const std::string& commit, const std::string& file) const;
  void mark_absent(const std::string& commit, const std::string& file) const;

  bool was_not_served(const std::string& commit, const std::string& file) const;
  void mark_not_served(const std::string& commit, const std::string& file) const;
  // From huggingface_hub's list of the commit's files, where there is one.
  std::optional<std::set<std::string>> listed_files(const std::string& commit) const;

  std::optional<std::string> only_gguf(const std::string& commit) const;
  void set_only_gguf(const std::string& commit, const std::string& file) const;

  const BlobStore& blobs() const { return blobs_; }
  Path keep_copy(const std::string& etag) const;  // of a blob that is about to be replaced

 private:
  Path folder_;
  BlobStore blobs_;
  std::string revision_;
};

// "OWNER/NAME", if `folder` is named as a model's folder in the cache.
std::optional<std::string> id_of_cache_folder(const Path& folder);

}  // namespace temper
