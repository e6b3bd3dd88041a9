#include "hub/backoff.h"

#include <curl/curl.h>

#include <algorithm>
#include <ctime>

#include "base/log.h"
#include "base/strings.h"

namespace temper {
namespace {

constexpr int kMaxFailures = 4;
constexpr int kMaxRequestedWaits = 5;
constexpr int64_t kMaxWaitS = 600;  // the hub counts requests in windows of five minutes

// As in `"api";r=0;t=55, "pages";r=9;t=3`, where r is the requests that remain and t the seconds until more.
std::optional<int64_t> rate_limit_reset_s(std::string header) {
  std::optional<int64_t> longest;
  std::erase_if(header, [](char c) { return c == ' ' || c == '\t'; });
  for (const std::string_view quota : split(header, ',')) {
    const auto parameter = [&](std::string_view start) {
      const size_t at = quota.find(start);
      return at == quota.npos ? std::nullopt
                              : parse_count(split(quota.substr(at + start.size()), ';').front());
    };
    if (parameter(";r=") == 0) longest = std::max(longest, parameter(";t="));
  }
  return longest;
}

// A date counts from the server's own clock, where the reply gives it.
std::optional<int64_t> retry_after_s(const HttpReply& reply) {
  const std::string value = reply.header("retry-after");
  if (const auto seconds = parse_count(value)) return seconds;
  const time_t then = curl_getdate(value.c_str(), nullptr);
  if (then < 0) return std::nullopt;
  const time_t sent = curl_getdate(reply.header("date").c_str(), nullptr);
  return std::max<int64_t>(then - (sent < 0 ? std::time(nullptr) : sent), 0);
}

}  // namespace

std::optional<int64_t> requested_wait_s(const HttpReply& reply) {
  return std::max(rate_limit_reset_s(reply.header("ratelimit")), retry_after_s(reply));
}

void Backoff::wait_after(const NetworkError& error) {
  if (!error.wait_s) {
    if (++failures_ >= kMaxFailures) throw error;
    warn("{}; trying again", error.what());
    settings_.sleep(settings_.retry_delay * (1 << (failures_ - 1)));
    return;
  }
  if (*error.wait_s > kMaxWaitS) {
    throw NetworkError(fmt::format("{}; it asks for a wait of {} s, and the limit is {} s: try again later",
                                   error.what(), *error.wait_s, kMaxWaitS));
  }
  if (++requested_waits_ > kMaxRequestedWaits)
    throw NetworkError(
        fmt::format("{}, even after {} waits: try again later", error.what(), kMaxRequestedWaits));
  inform("{}; waiting {} s, as it asks (Ctrl-C stops)", error.what(), *error.wait_s);
  settings_.sleep(std::chrono::seconds(*error.wait_s + 1));  // the server may have rounded down
}

}  // namespace temper
