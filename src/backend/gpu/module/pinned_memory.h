#pragma once

#include <array>
#include <map>

#include "backend/gpu/driver.h"
#include "backend/gpu/module/module_api.h"

// Host memory that a CUDA or HIP device copies from and to by itself, while the host goes on.
namespace temper::gpu {

// Large buffers, which are pinned where the system allows it, and otherwise pageable.
class HostBuffers {
 public:
  explicit HostBuffers(const ModuleApi& api) : api_(api) {}

  // Zeroed. Throws an Error if the host cannot spare it.
  std::shared_ptr<void> allocate(int64_t bytes);
  bool is_pinned(const void* address) const;

 private:
  const ModuleApi& api_;
  std::map<const char*, const char*> pinned_;  // each buffer's start, by its end
  bool warned_ = false;
};

// Writes to the device through a ring of pinned buffers. The host waits only when it comes round to a buffer
// that the device has yet to read.
class Staging {
 public:
  Staging(const ModuleApi& api, void* stream, int64_t buffer_bytes)
      : api_(api), stream_(stream), buffer_bytes_(buffer_bytes) {}

  void write(void* to, int64_t bytes, const Fill& fill);
  // Gives the buffers back, until the next write.
  void release();

 private:
  struct Buffer {
    std::shared_ptr<void> memory;
    std::shared_ptr<void> read;  // an event, recorded when the ring moves on; until then it counts as done
  };

  void allocate();
  char* take(int64_t bytes);

  const ModuleApi& api_;
  void* stream_;
  int64_t buffer_bytes_;
  std::array<Buffer, 3> buffers_;
  size_t current_ = 0;
  int64_t used_ = 0;  // of the current buffer
};

}  // namespace temper::gpu
