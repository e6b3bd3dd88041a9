#include "backend/gpu/module/module_api.h"

#include "base/error.h"

namespace temper::gpu {
namespace {

// Flags of streams and of events, the same in both.
constexpr unsigned kNonBlocking = 1;  // not ordered with the default stream
constexpr unsigned kDisableTiming = 2;

}  // namespace

void StatusCheck::operator()(int status, std::string_view action) const {
  if (status == 0) return;
  const char* text = text_of(status);
  fail("{} cannot {}: {} (error {})", vendor, action, text != nullptr ? text : "unknown error", status);
}

const ModuleApi& ModuleApi::current() const {
  make_current();
  return *this;
}

const ModuleApi& ModuleApi::settled() const {
  current().synchronize();
  return *this;
}

std::shared_ptr<void> ModuleApi::new_stream() const {
  void* stream = nullptr;
  check(current().create_stream(&stream, kNonBlocking), "make a stream");
  return {stream, [this](void* released) { settled().destroy_stream(released); }};
}

std::shared_ptr<void> ModuleApi::new_event(bool timed) const {
  void* event = nullptr;
  check(current().create_event(&event, timed ? 0 : kDisableTiming), "make an event");
  return {event, [this](void* released) { current().destroy_event(released); }};
}

}  // namespace temper::gpu
