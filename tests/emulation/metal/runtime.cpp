#include "emulation/metal/runtime.h"

#include <unistd.h>

#include <cstdio>
#include <mutex>
#include <set>
#include <unordered_map>
#include <vector>

#include "emulation/core/report.h"

namespace temper::emulator::objc {
namespace {

struct ClassObject : Object {
  explicit ClassObject(Class from) : definition(std::move(from)) {}
  Class definition;
};

struct Runtime {
  std::recursive_mutex mutex;
  std::unordered_map<const Object*, int> references;
  std::set<const Object*> permanent;
  std::map<std::type_index, ClassObject*> classes;
  std::set<std::string> selectors;
  size_t lookups = 0;  // of selectors

  const Class& class_of(const Object* object) const { return classes.at(typeid(*object))->definition; }

  ~Runtime() {
    std::map<std::string, int> leaks;
    for (const auto& [object, count] : references) {
      if (!permanent.contains(object)) ++leaks[class_of(object).name];
    }
    for (const auto& [name, count] : leaks) violation(fmt::format("{} {} leaked", count, name));
  }
} runtime;

// Each thread's pools, the innermost last.
thread_local std::vector<std::vector<Object*>> pools;

const Method* find_method(Object* self, std::string_view selector) {
  const auto* as_class = dynamic_cast<ClassObject*>(self);
  const auto& methods =
      as_class != nullptr ? as_class->definition.class_methods : runtime.class_of(self).methods;
  const auto found = methods.find(selector);
  return found != methods.end() ? &found->second : nullptr;
}

uint64_t send(Object* self, Message& message) {
  require_alive(self, message.selector);
  if (message.selector == "retain") {
    retain(self);
    return reinterpret_cast<uint64_t>(self);
  }
  if (message.selector == "release") {
    release(self);
    return 0;
  }
  if (message.selector == "respondsToSelector:")
    return find_method(self, message.next<const char*>()) != nullptr;
  // Any of Apple's methods may leave a temporary object.
  require(!pools.empty(), "{} is sent with no autorelease pool in place", message.selector);
  const Method* method = find_method(self, message.selector);
  if (method == nullptr) {
    const auto* as_class = dynamic_cast<ClassObject*>(self);
    abort_with(fmt::format("[{} {}]: unrecognized selector",
                           as_class != nullptr ? as_class->definition.name : runtime.class_of(self).name,
                           message.selector));
  }
  return (*method)(self, message);
}

}  // namespace

void abort_with(const std::string& line) {
  report(line);
  std::fflush(nullptr);
  _exit(kViolationStatus);
}

Object::Object() {
  const std::lock_guard lock(runtime.mutex);
  runtime.references[this] = 1;
}

void require_alive(const Object* object, std::string_view selector) {
  const std::lock_guard lock(runtime.mutex);
  require(runtime.references.contains(object), "{} meets {}", selector,
          object == nullptr ? "nil" : "an object that has been freed");
}

void retain(Object* object) {
  const std::lock_guard lock(runtime.mutex);
  ++runtime.references.at(object);
}

void release(Object* object) {
  const std::lock_guard lock(runtime.mutex);
  require_alive(object, "release");
  if (--runtime.references.at(object) > 0) return;
  runtime.references.erase(object);
  delete object;
}

void add_to_pool(Object* object) { pools.back().push_back(object); }

void make_permanent(Object* object) {
  const std::lock_guard lock(runtime.mutex);
  runtime.permanent.insert(object);
}

size_t selector_lookups() {
  const std::lock_guard lock(runtime.mutex);
  return runtime.lookups;
}

size_t live_objects() {
  const std::lock_guard lock(runtime.mutex);
  return runtime.references.size() - runtime.permanent.size();
}

bool define(Class definition) {
  auto* object = new ClassObject(std::move(definition));
  make_permanent(object);
  runtime.classes[object->definition.instances] = object;
  return true;
}

extern "C" {

Object* objc_getClass(const char* name) {
  for (const auto& [type, object] : runtime.classes) {
    if (object->definition.name == name) return object;
  }
  return nullptr;
}

const char* sel_registerName(const char* name) {
  const std::lock_guard lock(runtime.mutex);
  ++runtime.lookups;
  return runtime.selectors.insert(name).first->c_str();
}

uint64_t objc_msgSend(Object* self, const char* selector, ...) {
  if (self == nullptr) return 0;
  Message message;
  message.selector = selector;
  va_start(message.arguments, selector);
  const uint64_t result = send(self, message);
  va_end(message.arguments);
  return result;
}

// A pool's token is its depth.
size_t objc_autoreleasePoolPush() {
  pools.emplace_back();
  return pools.size();
}

void objc_autoreleasePoolPop(size_t token) {
  require(token == pools.size(), "an autorelease pool ends out of turn, or on another thread");
  for (Object* object : pools.back()) release(object);
  pools.pop_back();
}

}  // extern "C"

}  // namespace temper::emulator::objc
