#pragma once

#include <fmt/format.h>

#include <cstdarg>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <type_traits>
#include <typeindex>

// A stand-in Objective-C runtime, whose classes are C++ classes. It ends the process at a message that an
// object does not know, a message to a freed object or an autorelease without a pool, and fails it if any
// object is left at the end.
namespace temper::emulator::objc {

// As Metal's own validation does, with kViolationStatus.
[[noreturn]] void abort_with(const std::string& line);

template <class... Args>
void require(bool holds, fmt::format_string<Args...> format, Args&&... args) {
  if (!holds) abort_with(fmt::format(format, std::forward<Args>(args)...));
}

// A new object has one reference, which its maker owns.
struct Object {
  Object();
  virtual ~Object() = default;
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;

  // Addresses are never used again, so that a stale pointer is always known for one.
  static void* operator new(size_t bytes) { return ::operator new(bytes); }
  static void operator delete(void* /*memory*/) {}
};

void retain(Object* object);
void release(Object* object);
void add_to_pool(Object* object);
void make_permanent(Object* object);  // for classes and singletons, which are no leak
void require_alive(const Object* object, std::string_view selector);
size_t live_objects();
size_t selector_lookups();

template <class T>
T* autoreleased(T* object) {
  add_to_pool(object);
  return object;
}

// A reference that one stand-in object has to another.
template <class T>
std::shared_ptr<T> hold(T* object) {
  retain(object);
  return {object, release};
}

// The arguments of one message. Linux passes them to a variadic function as it would to the method.
struct Message {
  std::string_view selector;
  va_list arguments;

  template <class T>
  T next() {
    if constexpr (std::is_same_v<T, bool>) {
      return (va_arg(arguments, int) & 0xff) != 0;
    } else if constexpr (std::is_convertible_v<T, Object*>) {
      auto* object = va_arg(arguments, Object*);
      require_alive(object, selector);
      require(dynamic_cast<T>(object) != nullptr, "{} is given an object of the wrong class", selector);
      return static_cast<T>(object);
    } else {
      return va_arg(arguments, T);
    }
  }
};

class Method {
 public:
  template <class Self, class Result, class... Args>
  Method(Result (Self::*member)(Args...))
      : call_([member](Object* self, Message& message) {
          return invoke<Result>(
              member, std::tuple<Self*, Args...>{static_cast<Self*>(self), message.next<Args>()...});
        }) {}

  template <class Result, class... Args>
  Method(Result (*function)(Args...))
      : call_([function](Object* /*self*/, [[maybe_unused]] Message& message) {
          return invoke<Result>(function, std::tuple<Args...>{message.next<Args>()...});
        }) {}

  uint64_t operator()(Object* self, Message& message) const { return call_(self, message); }

 private:
  template <class Result>
  static uint64_t invoke(auto function, auto arguments) {
    if constexpr (std::is_void_v<Result>) {
      std::apply(function, arguments);
      return 0;
    } else if constexpr (std::is_pointer_v<Result>) {
      return reinterpret_cast<uint64_t>(std::apply(function, arguments));
    } else {
      return std::apply(function, arguments);
    }
  }

  std::function<uint64_t(Object*, Message&)> call_;
};

struct Class {
  std::string name;
  std::type_index instances;
  std::map<std::string, Method, std::less<>> methods;
  std::map<std::string, Method, std::less<>> class_methods;
};

// Returns true, to initialise a static.
bool define(Class definition);

}  // namespace temper::emulator::objc
