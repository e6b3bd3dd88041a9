// Stands in for IOKit and the part of Core Foundation that comes with it. With
// $TEMPER_EMULATED_NO_STATISTICS, the accelerator has no properties, as in a virtual machine.

#include <list>
#include <map>
#include <string>

#include "base/files.h"
#include "emulation/core/report.h"

namespace temper::emulator {
namespace {

constexpr unsigned kAccelerator = 7;

// Each object is a text: a string's own, a matching dictionary's class, a dictionary's name or a number's
// digits.
struct Registry {
  std::list<std::string> objects;
  int services = 0;
  const std::map<std::string, std::string> statistics{{"Alloc system memory", "9663676416"},
                                                      {"In use system memory", "6442450944"},
                                                      {"In use system memory (driver)", "0"},
                                                      {"Device Utilization %", "43"}};

  ~Registry() {
    if (!objects.empty() || services != 0) violation("objects of IOKit's were never released");
  }
} registry;

}  // namespace

extern "C" {

void CFRelease(const std::string* object) {
  if (registry.objects.remove_if([&](const std::string& each) { return &each == object; }) == 0)
    violation("CFRelease of something that the caller does not own");
}

const std::string* CFStringCreateWithCString(void* /*allocator*/, const char* text, unsigned encoding) {
  return encoding == 0x08000100 ? &registry.objects.emplace_back(text) : nullptr;
}

const std::string* CFDictionaryGetValue(const std::string* dictionary, const std::string* key) {
  if (*dictionary != "PerformanceStatistics" || !registry.statistics.contains(*key)) return nullptr;
  return &registry.statistics.at(*key);
}

unsigned char CFNumberGetValue(const std::string* number, int64_t type, int64_t* value) {
  *value = std::stoll(*number);
  return type == 4 ? 1 : 0;
}

const std::string* IOServiceMatching(const char* name) { return &registry.objects.emplace_back(name); }

unsigned IOServiceGetMatchingService(unsigned port, const std::string* matching) {
  const bool found = port == 0 && *matching == "IOAccelerator";
  CFRelease(matching);
  registry.services += found ? 1 : 0;
  return found ? kAccelerator : 0;
}

int IOObjectRelease(unsigned service) {
  if (service != kAccelerator || registry.services-- == 0) violation("IOObjectRelease of no service");
  return 0;
}

const std::string* IORegistryEntryCreateCFProperty(unsigned service, const std::string* key,
                                                   void* /*allocator*/, unsigned /*options*/) {
  if (service != kAccelerator || environment("TEMPER_EMULATED_NO_STATISTICS")) return nullptr;
  if (*key == "gpu-core-count")
    return &registry.objects.emplace_back(environment("TEMPER_EMULATED_GPU_CORES").value_or("8"));
  return *key == "PerformanceStatistics" ? &registry.objects.emplace_back(*key) : nullptr;
}
}

}  // namespace temper::emulator
