#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <memory>
#include <new>
#include <type_traits>
#include <vector>

#include "base/error.h"
#include "base/integers.h"
#include "base/non_copyable.h"

namespace temper::jinja {

constexpr size_t kMaxSourceBytes = kMiB;
constexpr int kMaxNesting = 100;  // of blocks and brackets in the source
constexpr int kMaxDepth = 300;    // while rendering: under 1 KiB a level, and a macOS thread has 512 KiB
constexpr size_t kMaxSteps = 50'000'000;
constexpr size_t kMaxMemoryBytes = 256 * kMiB;
constexpr size_t kMaxStringBytes = 16 * kMiB;
constexpr size_t kMaxListItems = 1'000'000;
constexpr size_t kMaxRangeItems = 100'000;  // as in Jinja's sandbox

// The memory and the allowance of work of one render. Nothing is freed before the render ends, so values
// are plain pointers: a cycle cannot leak, and a deep structure has no destructor to overflow the stack.
class Arena {
 public:
  // Not initialised.
  template <class T>
  T* allocate(size_t count) {
    static_assert(std::is_trivially_destructible_v<T> && alignof(T) <= kAlignment);
    const auto bytes = static_cast<size_t>(round_up(count * sizeof(T), kAlignment));
    if (bytes > free_bytes_) add_block(std::max(bytes, kBlockBytes));
    void* result = next_;
    next_ += bytes;
    free_bytes_ -= bytes;
    return static_cast<T*>(result);
  }

  template <class T>
  T* make(const T& value) {
    return new (allocate<T>(1)) T(value);
  }

  // Whatever changes an object in place calls this first, so that roll_back can restore it.
  template <class T>
  void will_change(T& object) {
    static_assert(std::is_trivially_copyable_v<T>);
    if (recording_) changes_.push_back({&object, make(object), sizeof(T)});
  }
  void record_changes() { recording_ = true; }
  void roll_back() {
    for (; !changes_.empty(); changes_.pop_back())
      std::memcpy(changes_.back().object, changes_.back().before, changes_.back().bytes);
    recording_ = false;
  }

  // Work that allocates is bounded by the memory limit. All other work must be counted here.
  void step(size_t count = 1) {
    steps_ += count;
    if (steps_ > kMaxSteps) fail("the template runs for more than {} steps", kMaxSteps);
  }
  void scan(size_t bytes) { step(1 + bytes / 16); }

  // One step, and one level of recursion until the end of the scope.
  class Level : NonCopyable {
   public:
    explicit Level(Arena& arena) : arena_(arena) {
      arena.step();
      if (++arena.depth_ > kMaxDepth) fail("calls or values are nested more than {} levels deep", kMaxDepth);
    }
    ~Level() { --arena_.depth_; }

   private:
    Arena& arena_;
  };

 private:
  static constexpr size_t kAlignment = 8;
  static constexpr size_t kBlockBytes = 32 * kKiB;

  struct Change {
    void* object;
    const void* before;
    size_t bytes;
  };

  void add_block(size_t bytes) {
    total_bytes_ += bytes;
    if (total_bytes_ > kMaxMemoryBytes) {
      fail("the template needs more than {} MiB of memory", kMaxMemoryBytes / kMiB);
    }
    blocks_.push_back(std::unique_ptr<std::byte[]>(new std::byte[bytes]));  // make_unique would zero it
    next_ = blocks_.back().get();
    free_bytes_ = bytes;
  }

  std::vector<std::unique_ptr<std::byte[]>> blocks_;
  std::byte* next_ = nullptr;
  size_t free_bytes_ = 0;
  size_t total_bytes_ = 0;
  size_t steps_ = 0;
  int depth_ = 0;
  std::vector<Change> changes_;
  bool recording_ = false;
};

}  // namespace temper::jinja
