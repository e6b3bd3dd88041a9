// What the GPU's driver keeps in the I/O registry, as `ioreg -rc IOAccelerator` shows it.

#include "backend/gpu/metal/metal.h"
#include "backend/gpu/metal/objc.h"
#include "base/error.h"

namespace temper::gpu::metal {
namespace {

constexpr unsigned kDefaultMainPort = 0;
constexpr unsigned kCFStringEncodingUTF8 = 0x08000100;
constexpr int64_t kCFNumberSInt64Type = 4;

// Core Foundation's functions are found through IOKit, which depends on it.
struct IoKit {
  using Ref = const void*;
  using OwnedRef = std::unique_ptr<const void, void (*)(Ref)>;

  SharedLibrary library = open_library("/System/Library/Frameworks/IOKit.framework/", "IOKit");
  Ref (*matching)(const char*) = library["IOServiceMatching"];
  unsigned (*find_service)(unsigned, Ref consumed) = library["IOServiceGetMatchingService"];
  int (*release_service)(unsigned) = library["IOObjectRelease"];
  Ref (*copy_property)(unsigned, Ref key, Ref allocator,
                       unsigned) = library["IORegistryEntryCreateCFProperty"];
  Ref (*new_string)(Ref allocator, const char*, unsigned) = library["CFStringCreateWithCString"];
  Ref (*value_for)(Ref dictionary, Ref key) = library["CFDictionaryGetValue"];
  unsigned char (*get_number)(Ref, int64_t, void*) = library["CFNumberGetValue"];
  void (*release)(Ref) = library["CFRelease"];

  OwnedRef string(const char* text) const {
    return {new_string(nullptr, text, kCFStringEncodingUTF8), release};
  }

  // Null if the GPU has none of that name.
  OwnedRef property(const char* name) const {
    const unsigned service = find_service(kDefaultMainPort, matching("IOAccelerator"));
    if (service == 0) return {nullptr, release};
    OwnedRef found(copy_property(service, string(name).get(), nullptr, 0), release);
    release_service(service);
    return found;
  }

  std::optional<int64_t> number(const OwnedRef& dictionary, const char* key) const {
    return number(dictionary ? value_for(dictionary.get(), string(key).get()) : nullptr);
  }

  std::optional<int64_t> number(Ref found) const {
    int64_t value = 0;
    if (found == nullptr || get_number(found, kCFNumberSInt64Type, &value) == 0) return std::nullopt;
    return value;
  }
};

}  // namespace

std::optional<int64_t> gpu_core_count() {
  const IoKit kit;
  return kit.number(kit.property("gpu-core-count").get());
}

Sensor open_sensor(int index) {
  const Survey found = survey();
  if (index != 0 || found.devices.empty()) fail("there is no Metal device {}", index);
  return [kit = IoKit(), total = found.devices.front().memory_bytes] {
    const IoKit::OwnedRef statistics = kit.property("PerformanceStatistics");
    return Reading{kit.number(statistics, "In use system memory"), total,
                   kit.number(statistics, "Device Utilization %")};
  };
}

}  // namespace temper::gpu::metal
