#include "backend/gpu/module/pinned_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/integers.h"
#include "base/log.h"
#include "system/cores.h"
#include "system/machine.h"
#include "system/thread_pool.h"

namespace temper::gpu {
namespace {

// Makes the system find and clear the pages, on all cores. Pinning would do it on one.
void touch_pages(char* memory, int64_t bytes) {
  constexpr int64_t kShare = 8 * kMiB;
  constexpr int64_t kPage = 4 * kKiB;
  const int64_t shares = ceil_div(bytes, kShare);
  cpu::ThreadPool pool(static_cast<int>(std::min<int64_t>(shares, usable_cores())));
  pool.for_each(shares, [&](int64_t share, int) {
    for (int64_t at = share * kShare; at < std::min(bytes, (share + 1) * kShare); at += kPage) memory[at] = 0;
  });
}

}  // namespace

std::shared_ptr<void> HostBuffers::allocate(int64_t bytes) {
  // The system would promise the memory, and then kill the process for using it.
  const int64_t available = cpu::usable_memory().available;
  void* memory = bytes > available
                     ? MAP_FAILED
                     : mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    fail(ErrorCode::kOutOfMemory,
         "the host is out of memory: wanted {} more for the GPU's use, {} is available", format_bytes(bytes),
         format_bytes(available));
  }
  std::shared_ptr<void> mapping(memory, [bytes](void* released) { munmap(released, bytes); });
#ifdef __linux__
  madvise(memory, bytes, MADV_DONTFORK);  // a fork copies pinned pages at once, and compilers run in forks
#endif
  cpu::ask_for_huge_pages(memory, bytes);
  touch_pages(static_cast<char*>(memory), bytes);
  try {
    // WSL's cap on pinned memory may be as low as 500 MB, and staging needs a part of that.
    if (is_wsl()) fail("WSL allows little pinned memory");
    api_.check(api_.current().pin(memory, bytes, 0),
               fmt::format("pin {} of the host's memory", format_bytes(bytes)));
  } catch (const Error& error) {
    if (!std::exchange(warned_, true))
      warn("{}, so what stays on the host reaches the GPU more slowly", error.what());
    return mapping;
  }
  const char* end = static_cast<char*>(memory) + bytes;
  pinned_[end] = static_cast<char*>(memory);
  return {memory, [this, mapping, end](void* released) mutable {
            api_.settled().unpin(released);
            pinned_.erase(end);
            mapping.reset();
          }};
}

bool HostBuffers::is_pinned(const void* address) const {
  const auto found = pinned_.upper_bound(static_cast<const char*>(address));
  return found != pinned_.end() && found->second <= address;
}

void Staging::write(void* to, int64_t bytes, const Fill& fill) {
  for (int64_t first = 0; first < bytes; first += buffer_bytes_) {
    const int64_t count = std::min(buffer_bytes_, bytes - first);
    char* part = take(count);
    fill(first, {part, static_cast<size_t>(count)});
    api_.check(api_.current().copy_to_device(static_cast<char*>(to) + first, part, count, stream_),
               "copy to the device");
  }
}

void Staging::release() {
  buffers_ = {};
  used_ = 0;
}

void Staging::allocate() {
  for (Buffer& buffer : buffers_) {
    buffer.read = api_.new_event();
    void* memory = api_.check.result_of("allocate pinned memory", api_.allocate_pinned, buffer_bytes_, 0);
    buffer.memory = {memory, [&api = api_](void* released) { api.settled().free_pinned(released); }};
  }
}

char* Staging::take(int64_t bytes) {
  if (!buffers_.back().memory) allocate();
  if (used_ + bytes > buffer_bytes_) {
    api_.check(api_.current().record_event(buffers_[current_].read.get(), stream_), "mark its work");
    current_ = (current_ + 1) % buffers_.size();
    used_ = 0;
    api_.check(api_.synchronize_event(buffers_[current_].read.get()), "finish its work");
  }
  char* part = static_cast<char*>(buffers_[current_].memory.get()) + used_;
  used_ += round_up(bytes, 256);
  return part;
}

}  // namespace temper::gpu
