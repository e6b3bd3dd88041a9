// NSString, NSArray, NSError and NSProcessInfo.

#include <utility>

#include "base/files.h"
#include "emulation/metal/objects.h"

namespace temper::emulator::objc {
namespace {

struct Version {
  int64_t major_version, minor_version, patch_version;
};

struct Activity : Object {
  ~Activity() override { require(ended, "an activity is released before endActivity:"); }

  bool prevents_sleep = false;
  bool ended = false;
};

struct ProcessInfo : Object {};

ProcessInfo* process_info() {
  static ProcessInfo* const singleton = [] {
    auto* made = new ProcessInfo;
    make_permanent(made);
    return made;
  }();
  return singleton;
}

bool is_at_least(Version version) {
  require(version.minor_version == 0 && version.patch_version == 0,
          "only major versions of macOS have a model");
  return static_cast<int64_t>(macos_version()) >= version.major_version;
}

String* version_string() {
  return autoreleased(new String(fmt::format("Version {}.0 (emulated)", macos_version())));
}

Activity* begin_activity(UInteger options, String* reason) {
  constexpr UInteger kIdleSystemSleepDisabled = 1 << 20;
  require(!reason->text.empty(), "an activity needs a reason");
  auto* activity = autoreleased(new Activity);
  activity->prevents_sleep = (options & kIdleSystemSleepDisabled) != 0;
  statistics().sleep_assertions += activity->prevents_sleep;
  return activity;
}

void end_activity(Activity* activity) {
  require(!std::exchange(activity->ended, true), "an activity ends twice");
  statistics().sleep_assertions -= activity->prevents_sleep;
}

String* string_with(const char* text, UInteger encoding) {
  require(encoding == 4, "only UTF-8 strings have a model");
  return autoreleased(new String(text));
}

[[maybe_unused]] const bool kDefinesFoundation =
    define({"NSString",
            typeid(String),
            {{"UTF8String", &String::utf8}},
            {{"stringWithCString:encoding:", string_with}}}) &&
    define({"NSArray", typeid(Array), {{"count", &Array::count}, {"objectAtIndex:", &Array::at}}}) &&
    define({"NSError",
            typeid(NSError),
            {{"code", &NSError::code}, {"localizedDescription", &NSError::description}}}) &&
    define({"NSActivity", typeid(Activity)}) &&
    define({"NSProcessInfo",
            typeid(ProcessInfo),
            {{"isOperatingSystemAtLeastVersion:", is_at_least},
             {"operatingSystemVersionString", version_string},
             {"beginActivityWithOptions:reason:", begin_activity},
             {"endActivity:", end_activity}},
            {{"processInfo", process_info}}});

}  // namespace

UInteger number_from(const char* variable, UInteger otherwise) {
  const auto text = environment(variable);
  if (!text) return otherwise;
  require(text->find_first_not_of("0123456789") == std::string::npos, "{}: wanted a number, got {}", variable,
          *text);
  return std::stoull(*text);
}

UInteger macos_version() { return number_from("TEMPER_EMULATED_MACOS", 15); }

Object* Array::at(UInteger index) {
  require(index < items.size(), "index {} is beyond an array of {}", index, items.size());
  return items[index].get();
}

Statistics& statistics() {
  static Statistics counted;
  return counted;
}

}  // namespace temper::emulator::objc
