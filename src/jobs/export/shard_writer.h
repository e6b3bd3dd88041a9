#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "formats/safetensors.h"

namespace temper {

// Writes model.safetensors, or shards of it and their index, without holding more than it is handed.
class ShardWriter {
 public:
  // `layout` has the types and shapes of what each call of write() will bring, which stays in one shard.
  ShardWriter(Path folder, std::vector<TensorMap> layout, int64_t shard_bytes);

  void write(const TensorMap& tensors);
  void finish();

 private:
  std::string name_of_shard(size_t shard) const;
  void start_shard(size_t shard);

  Path folder_;
  std::vector<TensorMap> layout_;
  std::vector<size_t> shard_of_;  // for each entry of layout_
  size_t next_ = 0;
  std::optional<AtomicFile> file_;
};

}  // namespace temper
