#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <string>

#include "backend/gpu/driver.h"
#include "backend/gpu/metal/objc.h"
#include "base/non_copyable.h"

namespace temper::gpu::metal {

// What BufferView::buffer points at: memory that the host and the GPU share.
struct Buffer {
  Owned handle;
  std::shared_ptr<void> residency;  // from Residency::track
  char* contents = nullptr;
  int64_t last_use = 0;  // the number of the last command buffer that has it, counted from 1
};

// Launches, gathered into command buffers that are too short for macOS's GPU watchdog. They run in order, and
// keep their buffers and pipelines alive. Once one has failed, device memory holds half-done work, so every
// later call throws the same Error.
class Commands : NonCopyable {
 public:
  Commands(Id device, const Chip& chip);
  ~Commands();

  Id queue() const { return queue_.get(); }
  void launch(Id pipeline, const Launch& launch);
  // Afterwards the host may touch the buffer.
  void wait_for(const Buffer& buffer) { finish(buffer.last_use); }
  void wait() { finish(started_); }

 private:
  void start();
  void encode(Id pipeline, const Launch& launch, int64_t first_x, int64_t count_x);
  void commit();
  void finish(int64_t number);

  Owned queue_;
  int64_t max_operations_;        // in a command buffer
  int64_t least_groups_;          // in a part of a launch
  std::deque<Owned> unfinished_;  // oldest first
  Owned encoder_;                 // of the newest command buffer, until it is committed
  int64_t operations_ = 0;        // in the newest command buffer
  int dispatches_ = 0;
  int64_t started_ = 0;
  int64_t finished_ = 0;
  std::string failure_;
};

}  // namespace temper::gpu::metal
