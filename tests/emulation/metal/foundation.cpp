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

std::pair<UInteger, UInteger> macos_release() {
  const std::string text = environment("TEMPER_EMULATED_MACOS").value_or("15");
  const size_t dot = text.find('.');
  return {std::stoul(text), dot == text.npos ? 0 : std::stoul(text.substr(dot + 1))};
}

bool is_at_least(Version version) {
  require(version.patch_version == 0, "patch releases of macOS have no model");
  return is_macos_from(version.major_version, version.minor_version);
}

String* version_string() {
  return autoreleased(
      new String(fmt::format("Version {}.{} (emulated)", macos_version(), macos_release().second)));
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

UInteger macos_version() { return macos_release().first; }
bool is_macos_from(UInteger major, UInteger minor) { return macos_release() >= std::pair(major, minor); }

Object* Array::at(UInteger index) {
  require(index < items.size(), "index {} is beyond an array of {}", index, items.size());
  return items[index].get();
}

Statistics& statistics() {
  static Statistics counted;
  return counted;
}

}  // namespace temper::emulator::objc
