#include "hub/settings.h"

#include <algorithm>
#include <cctype>
#include <thread>

#include "base/error.h"
#include "base/integers.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "hub/http.h"

namespace temper {
namespace {

// A leading "~/" reaches us unexpanded from a Dockerfile or a .env file.
std::optional<Path> path_variable(const char* name) {
  const auto value = environment(name);
  const auto home = environment("HOME");
  if (value && home && value->starts_with("~/")) return Path(*home) / value->substr(2);
  return value;
}

bool flag_variable(const char* name) {
  const std::string value = ascii_lower(environment(name).value_or(""));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

int64_t seconds_variable(const char* name, int64_t otherwise) {
  constexpr int64_t kDay = 86400;  // a longer wait overflows libcurl's milliseconds on the way to forever
  const auto value = environment(name);
  if (!value) return otherwise;
  const auto seconds = parse_count(*value);
  if (!seconds || *seconds == 0) fail("{}: expected a whole number of seconds, found {:?}", name, *value);
  return std::min(*seconds, kDay);
}

Path home_folder() {
  const auto home = path_variable("HF_HOME");
  return home ? *home : user_cache_folder() / "huggingface";
}

Path cache_folder() {
  for (const char* name : {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}) {
    if (const auto folder = path_variable(name)) return *folder;
  }
  return home_folder() / "hub";
}

// The token goes into a request's header, where a line break would start another.
std::string clean_token(std::string_view text, std::string_view source) {
  text = trim_blanks(utf8::without_byte_order_mark(text));
  if (!std::ranges::all_of(text, [](unsigned char c) { return std::isgraph(c) != 0; }))
    fail("{}: expected an access token, found text with spaces or special characters", source);
  return std::string(text);
}

std::string find_token_variable() {
  for (const char* name : {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}) {
    if (environment(name)) return name;
  }
  return "";
}

std::string find_token(const std::string& variable) {
  if (!variable.empty()) return clean_token(environment(variable.c_str()).value(), variable);
  const auto chosen = path_variable("HF_TOKEN_PATH");
  const Path file = chosen ? *chosen : home_folder() / "token";
  return path_exists(file) ? clean_token(read_file(file, 64 * kKiB), file.string()) : "";
}

}  // namespace

HubSettings HubSettings::from_environment() {
  HubSettings settings;
  settings.endpoint = environment("HF_ENDPOINT").value_or("https://huggingface.co");
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  // The value is not shown, because it may hold a password.
  if (!origin_of(settings.endpoint))
    fail("HF_ENDPOINT: expected an address that starts with https:// or http://");
  settings.token_variable = find_token_variable();
  settings.token = find_token(settings.token_variable);
  settings.cache = cache_folder();
  settings.offline = flag_variable("HF_HUB_OFFLINE");
  settings.lookup_timeout_s = seconds_variable("HF_HUB_ETAG_TIMEOUT", settings.lookup_timeout_s);
  settings.download_timeout_s = seconds_variable("HF_HUB_DOWNLOAD_TIMEOUT", settings.download_timeout_s);
  settings.sleep = [](std::chrono::milliseconds time) { std::this_thread::sleep_for(time); };
  return settings;
}

}  // namespace temper
