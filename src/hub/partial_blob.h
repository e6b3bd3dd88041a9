#pragma once

#include <cstdint>
#include <exception>
#include <string_view>

#include "base/files.h"
#include "hub/checksum.h"
#include "hub/names.h"

namespace temper {

// A blob while it arrives, hashed as it is written.
//
// On Lustre, GPFS and some NFS mounts, flock excludes nobody, so each writer has a name of its own:
// BLOB.temper-RANDOM.incomplete. To resume is to rename a leftover to that name. Its writer may be alive on
// another machine, and then finds its name gone before its next write. Bytes go to their own offsets and no
// file is ever truncated, so a write that was already under way changes nothing.
class PartialBlob : NonCopyable {
 public:
  // Another program has resumed from this file, or has finished the blob.
  struct TakenOver : std::exception {};
  enum class Start { kFromLeftover, kEmpty };

  PartialBlob(Path blob, RemoteFile file, Start start);
  ~PartialBlob();  // leaves what is unfinished as BLOB.incomplete

  int64_t size() const { return size_; }
  void append(std::string_view bytes);
  void clear();
  // After the last byte: renames it to the blob if its size and hash are right, and otherwise clears it.
  bool commit();

 private:
  void claim_leftover() const;
  void require_ours() const;
  [[noreturn]] void fail_to_write() const;

  Path blob_;
  RemoteFile file_;
  Path path_;
  Checksum checksum_;
  int descriptor_ = -1;
  int64_t size_ = 0;
};

}  // namespace temper
