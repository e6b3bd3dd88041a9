#include "backend/gpu/metal/objc.h"

#include <cstdlib>

#include "backend/gpu/metal/api.h"
#include "base/error.h"

namespace temper::gpu::metal {
namespace {

SharedLibrary open_metal() {
  // While the display is on, macOS ends GPU work that is slow to give way to it, however short the command
  // buffers. This makes Apple's GPU driver more patient. A value that the user has set stays.
  setenv("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "1", 0);
  return open_library("/System/Library/Frameworks/Metal.framework/", "Metal");
}

struct Runtime {
  SharedLibrary objc = open_library("/usr/lib/", "libobjc.A.dylib");
  SharedLibrary metal = open_metal();  // which brings Foundation's classes with it
  Id (*get_class)(const char*) = objc["objc_getClass"];
  Sel (*register_selector)(const char*) = objc["sel_registerName"];
  void* send = objc["objc_msgSend"].address;
  void* (*push_pool)() = objc["objc_autoreleasePoolPush"];
  void (*pop_pool)(void*) = objc["objc_autoreleasePoolPop"];
  Id (*copy_all_devices)() = metal["MTLCopyAllDevices"];
  Id (*create_default_device)() = metal["MTLCreateSystemDefaultDevice"];
};

const Runtime& runtime() {
  static const auto* const opened = new Runtime;  // never destroyed, as a static object may own a driver
  return *opened;
}

}  // namespace

// Other systems can only have stand-ins, which their loader finds by name.
SharedLibrary open_library([[maybe_unused]] const std::string& folder, const std::string& name) {
#ifdef __APPLE__
  std::string problem;
  const auto library = SharedLibrary::open(folder + name, &problem);
  if (!library) fail("cannot load {}: {}", name, problem);
#else
  const auto library = SharedLibrary::open(name);
  if (!library) fail("Metal needs macOS");
#endif
  return *library;
}

Id class_named(const char* name) {
  Id found = runtime().get_class(name);
  if (found == nullptr) fail("this version of macOS has no class {}", name);
  return found;
}

Sel selector_named(const char* name) { return runtime().register_selector(name); }
void* message_function() { return runtime().send; }

void Release::operator()(Id object) const {
  const Pool pool;
  NSObject::kRelease(object);
}

Owned retained(Id object) { return Owned(NSObject::kRetain(object)); }

Pool::Pool() : pop_(runtime().pop_pool), token_(runtime().push_pool()) {}
Pool::~Pool() { pop_(token_); }

Id to_ns_string(const std::string& text) {
  Id string = NSString::kWithCString(class_named("NSString"), text.c_str(), kUTF8StringEncoding);
  TEMPER_ASSERT(string != nullptr);
  return string;
}

std::string from_ns_string(Id string) {
  const char* text = NSString::kUtf8(string);
  return text != nullptr ? text : "";
}

std::vector<Owned> all_devices() {
  const Pool pool;
  const Owned list(runtime().copy_all_devices());
  std::vector<Owned> devices(NSArray::kCount(list.get()));
  for (Integer i = 0; i < std::ssize(devices); ++i) devices[i] = retained(NSArray::kObjectAt(list.get(), i));
  if (!devices.empty()) return devices;

  // A sandbox may hide the list and not the default device, which only a program with CoreGraphics is given.
  open_library("/System/Library/Frameworks/CoreGraphics.framework/", "CoreGraphics");
  if (Id device = runtime().create_default_device()) devices.emplace_back(device);
  return devices;
}

}  // namespace temper::gpu::metal
