#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <vector>

namespace temper {

// The memory for a step's activations and gradients. Placement is a pure function of the sequence of requests
// and releases, so a dry run without memory finds exactly what the real step will need.
class Workspace {
 public:
  struct Block {
    std::shared_ptr<void> buffer;  // null past the reserved size; its last copy releases the block
    int64_t offset;
  };

  // A block never straddles a multiple of `slab_bytes`, the device's largest buffer.
  Block take(int64_t bytes, int64_t slab_bytes);

  // The end of the highest block taken since the last call.
  int64_t take_high_water();
  void reserve(int64_t bytes, int64_t slab_bytes,
               const std::function<std::shared_ptr<void>(int64_t)>& allocate);
  void release();

 private:
  std::map<int64_t, int64_t> taken_;  // start -> end
  std::vector<std::shared_ptr<void>> slabs_;
  int64_t reserved_ = 0;
  int64_t high_water_ = 0;
};

}  // namespace temper
