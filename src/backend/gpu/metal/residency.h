#pragma once

#include <cstdint>
#include <list>
#include <memory>

#include "backend/gpu/metal/objc.h"
#include "base/non_copyable.h"

namespace temper::gpu::metal {

// Residency sets, which keep buffers wired. macOS otherwise unwires them after about a second without work,
// and the next command buffer waits until they are wired again. They change nothing but speed.
class Residency : NonCopyable {
 public:
  // `free_bytes` is what the host has to spare. Both objects must outlive this one.
  Residency(Id device, Id queue, int64_t working_set, int64_t free_bytes);
  ~Residency();

  // Notes a buffer for as long as the result lives, which is no longer than the buffer or this object.
  std::shared_ptr<void> track(Id buffer, int64_t bytes);
  // Wires the noted buffers, the oldest first, as far as there is room.
  void wire();

 private:
  struct Set {
    Owned handle;
    int64_t bytes = 0;
    bool changed = false;  // since its last commit
  };

  struct Tracked {
    Id buffer;
    int64_t bytes;
    Set* set = nullptr;
  };

  Set* set_with_room();
  void unwire(const Tracked& tracked);

  Id device_;
  Id queue_;
  int64_t set_bytes_;  // a set that has this much takes no more
  int64_t room_;       // for more wired buffers
  std::list<Set> sets_;
  std::list<Tracked> tracked_;
};

}  // namespace temper::gpu::metal
