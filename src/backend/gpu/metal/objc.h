#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "base/non_copyable.h"
#include "system/shared_library.h"

// Objective-C from plain C++. The runtime and Metal are opened on first use, which throws an Error where they
// are absent.
namespace temper::gpu::metal {

struct Object;
struct Selector;
using Id = Object*;
using Sel = const Selector*;

// One of macOS's own libraries.
SharedLibrary open_library(const std::string& folder, const std::string& name);

Id class_named(const char* name);
Sel selector_named(const char* name);
void* message_function();  // objc_msgSend

// A method, called as `kMethod(receiver, arguments...)`. objc_msgSend jumps to the method with the registers
// as they are, so it has to be called through the method's exact prototype: on arm64, a variadic call would
// put the arguments on the stack.
template <class Signature>
struct Method;

template <class Result, class... Args>
struct Method<Result(Args...)> {
  static_assert(!std::is_class_v<Result>, "x86-64 returns structs through another function");

  const char* selector;
  mutable std::atomic<Sel> registered = nullptr;  // looking it up takes a lock, and costs more than the call

  Result operator()(Id receiver, Args... args) const {
    const auto send = reinterpret_cast<Result (*)(Id, Sel, Args...)>(message_function());
    if (registered == nullptr) registered = selector_named(selector);
    return send(receiver, registered, args...);
  }
};

// Methods whose names start with alloc, new or copy give an object that the caller owns. Any other object
// lives until the innermost Pool of the thread ends, unless it is retained.
struct Release {
  void operator()(Id object) const;
};
using Owned = std::unique_ptr<Object, Release>;

Owned retained(Id object);

// An autorelease pool. Every message is sent inside one, since Metal leaves temporary objects in it.
class Pool : NonCopyable {
 public:
  Pool();
  ~Pool();

 private:
  void (*pop_)(void*);
  void* token_;
};

Id to_ns_string(const std::string& text);
std::string from_ns_string(Id string);  // empty for nil

std::vector<Owned> all_devices();  // each an MTLDevice

}  // namespace temper::gpu::metal
