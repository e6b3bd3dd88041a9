#pragma once

#include <functional>
#include <memory>
#include <string_view>

namespace temper::gpu {

// Turns a call's status into an Error.
struct StatusCheck {
  std::string_view vendor;
  std::function<const char*(int)> text_of;  // may give null

  void operator()(int status, std::string_view action) const;
};

// The calls of CUDA and HIP that differ only in name, for one open device. CUDA's device pointer is a 64-bit
// integer, passed as a pointer is.
struct ModuleApi {
  StatusCheck check;
  // The current device belongs to the calling thread, which another driver may have used since. A failure
  // here shows in the call that follows.
  std::function<void()> make_current;
  int (*synchronize)();
  int (*memory_info)(size_t* available, size_t* total);
  int (*allocate)(void**, size_t);
  int (*free)(void*);
  int (*allocate_pinned)(void**, size_t, unsigned flags);
  int (*free_pinned)(void*);
  int (*pin)(void*, size_t, unsigned flags);
  int (*unpin)(void*);
  int (*fill)(void*, unsigned char, size_t, void* stream);
  int (*copy_to_device)(void*, const void*, size_t, void* stream);
  int (*copy_to_host)(void*, void*, size_t, void* stream);
  int (*create_stream)(void**, unsigned flags);
  int (*destroy_stream)(void*);
  int (*synchronize_stream)(void*);
  int (*stream_wait)(void* stream, void* event, unsigned flags);
  int (*create_event)(void**, unsigned flags);
  int (*destroy_event)(void*);
  int (*record_event)(void* event, void* stream);
  int (*synchronize_event)(void*);
  int (*milliseconds_between)(float*, void* start, void* end);
  int (*load_module)(void**, const void*);
  int (*unload_module)(void*);
  int (*module_function)(void**, void*, const char*);
  int (*launch)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void* stream,
                void**, void**);

  const ModuleApi& current() const;
  // For releasing what work under way may be using.
  const ModuleApi& settled() const;

  // Streams and events must not outlive this object.
  std::shared_ptr<void> new_stream() const;
  std::shared_ptr<void> new_event(bool timed = false) const;
};

}  // namespace temper::gpu
