#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string_view>

#include "base/error.h"
#include "emulation/core/memory.h"
#include "emulation/core/report.h"

// What the stand-ins for the vendors' libraries share. Inside them, a broken rule is an Error.
namespace temper::emulator {

// The stand-ins for libcuda and libamdhip64 have these two. A library needs the calling thread's context to
// be current.
void require_context();
// Runs `work` as a kernel on `stream` would run, or records it in the graph that is being captured.
void launch_library_kernel(void* stream, const std::function<void(const DeviceMemory&)>& work);

template <class... Args>
void require(bool condition, fmt::format_string<Args...> format, Args&&... args) {
  if (!condition) fail(format, std::forward<Args>(args)...);
}

inline void require_aligned(std::string_view what, const void* address, int64_t bytes) {
  require(reinterpret_cast<uintptr_t>(address) % bytes == 0, "{} is not aligned to {} bytes", what, bytes);
}

// The objects of one kind that the program has made and not yet destroyed.
template <class Object>
class Handles {
 public:
  explicit Handles(std::string_view kind) : kind_(kind) {}

  ~Handles() {
    if (!live_.empty()) violation(fmt::format("{} of {} were never destroyed", live_.size(), kind_));
  }

  void create(void** handle, Object object) {
    require(handle != nullptr, "there is no place for the new one of {}", kind_);
    const std::lock_guard lock(mutex_);
    auto made = std::make_shared<Object>(std::move(object));
    *handle = made.get();
    live_[*handle] = std::move(made);
  }

  std::shared_ptr<Object> at(const void* handle) {
    const std::lock_guard lock(mutex_);
    require(live_.contains(handle), "{} is none of {}", handle, kind_);
    return live_[handle];
  }

  void destroy(const void* handle) {
    const std::lock_guard lock(mutex_);
    if (live_.erase(handle) == 0) violation(fmt::format("one of {} was destroyed, but is not alive", kind_));
  }

 private:
  std::string_view kind_;
  std::mutex mutex_;
  std::map<const void*, std::shared_ptr<Object>> live_;
};

}  // namespace temper::emulator
