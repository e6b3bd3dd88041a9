#include "hub/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <ctime>
#include <exception>

#include "base/files.h"
#include "base/log.h"
#include "base/strings.h"

namespace temper {
namespace {

constexpr long kConnectTimeoutS = 10;

std::string take_string(char* text) {
  const std::unique_ptr<char, void (*)(void*)> owner(text, curl_free);
  return text == nullptr ? "" : text;
}

// The curl program reads these variables, but its library does not.
void use_certificates(CURL* curl) {
  for (const char* name : {"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"}) {
    if (const auto file = environment(name)) {
      curl_easy_setopt(curl, CURLOPT_CAINFO, file->c_str());
      curl_easy_setopt(curl, CURLOPT_PROXY_CAINFO, file->c_str());
      break;
    }
  }
  if (const auto folder = environment("SSL_CERT_DIR")) {
    if (curl_easy_setopt(curl, CURLOPT_CAPATH, folder->c_str()) != CURLE_OK)
      warn("this system's libcurl cannot use SSL_CERT_DIR; set SSL_CERT_FILE instead");
    curl_easy_setopt(curl, CURLOPT_PROXY_CAPATH, folder->c_str());
  }
}

// Null leaves the choice to libcurl, which reads every proxy variable in both cases except HTTP_PROXY.
const char* proxy_for(const std::string& origin) {
  const bool applies =
      environment("HTTP_PROXY") && origin.starts_with("http://") && !environment("http_proxy");
  return applies ? std::getenv("HTTP_PROXY") : nullptr;
}

HttpReply reply_so_far(CURL* curl) {
  long status = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
  HttpReply reply{.status = static_cast<int>(status)};
  for (curl_header* header = curl_easy_nextheader(curl, CURLH_HEADER, -1, nullptr); header != nullptr;
       header = curl_easy_nextheader(curl, CURLH_HEADER, -1, header)) {
    reply.headers[ascii_lower(header->name)] = header->value;
  }
  char* redirect = nullptr;
  curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &redirect);
  if (redirect != nullptr) reply.redirect = redirect;
  return reply;
}

struct Transfer {
  CURL* curl;
  const HttpRequest& request;
  std::optional<HttpReply> reply;
  size_t ignored_bytes = 0;
  std::exception_ptr error;

  // False if `action` threw: an exception must not unwind through libcurl.
  bool attempt(const std::function<void()>& action) {
    try {
      if (action) action();
    } catch (...) {
      error = std::current_exception();
    }
    return !error;
  }
};

size_t on_body(char* data, size_t /*one*/, size_t count, void* context) {
  constexpr size_t kMaxErrorPage = 16 << 20;
  Transfer& transfer = *static_cast<Transfer*>(context);
  const bool taken = transfer.attempt([&] {
    if (!transfer.reply) transfer.reply = reply_so_far(transfer.curl);
    if (transfer.reply->succeeded() || transfer.request.local)
      return transfer.request.receive(*transfer.reply, {data, count});
    transfer.ignored_bytes += count;
    if (transfer.ignored_bytes > kMaxErrorPage)
      fail("the server's error page (HTTP {}) does not end", transfer.reply->status);
  });
  return taken ? count : 0;
}

int on_wait(void* context, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
  Transfer& transfer = *static_cast<Transfer*>(context);
  return transfer.attempt(transfer.request.cancel_check) ? 0 : 1;
}

[[noreturn]] void fail_transfer(const std::string& origin, CURLcode code, std::string_view detail) {
  const std::string reason(detail.empty() ? curl_easy_strerror(code) : detail.substr(0, detail.find('\n')));
  if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE) {
    fail("cannot trust {}: {}; check SSL_CERT_FILE, SSL_CERT_DIR, CURL_CA_BUNDLE and REQUESTS_CA_BUNDLE",
         origin, reason);
  }
  throw NetworkError(fmt::format("the connection to {} failed: {}", origin, reason));
}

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

std::string HttpReply::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

std::optional<int64_t> requested_wait_s(const HttpReply& reply) {
  return std::max(rate_limit_reset_s(reply.header("ratelimit")), retry_after_s(reply));
}

HttpClient::HttpClient() : curl_(curl_easy_init(), curl_easy_cleanup) {
  CURL* curl = curl_.get();
  if (curl == nullptr) fail("libcurl cannot start");
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "temper");
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kConnectTimeoutS);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);  // bytes a second
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_wait);
  use_certificates(curl);
}

HttpReply HttpClient::send(const HttpRequest& request) {
  const auto origin = origin_of(request.url);
  TEMPER_ASSERT(origin.has_value());

  // Sizes and ranges must count the file's own bytes, not compressed ones.
  const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(
      curl_slist_append(nullptr, "Accept-Encoding: identity"), curl_slist_free_all);
  if (!request.token.empty())
    curl_slist_append(headers.get(), ("Authorization: Bearer " + request.token).c_str());
  if (request.first_byte > 0 || request.last_byte) {
    const std::string last = request.last_byte ? std::to_string(*request.last_byte) : "";
    curl_slist_append(headers.get(), fmt::format("Range: bytes={}-{}", request.first_byte, last).c_str());
  }

  CURL* curl = curl_.get();
  Transfer transfer{curl, request};
  std::array<char, CURL_ERROR_SIZE> detail{};
  const auto timeout = static_cast<long>(request.timeout_s);
  curl_easy_setopt(curl, CURLOPT_URL, request.url.c_str());
  curl_easy_setopt(curl, request.receive ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
  curl_easy_setopt(curl, CURLOPT_TIMEOUT, request.receive ? 0L : timeout);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, timeout);
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail.data());
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, request.cancel_check ? 0L : 1L);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, request.local ? 1L : 0L);  // the server has many threads
  if (request.body) {
    curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE, static_cast<long>(request.body->size()));
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size is set above
    curl_easy_setopt(curl, CURLOPT_POSTFIELDS, request.body->data());
  }
  curl_easy_setopt(curl, CURLOPT_PROXY, request.local ? "" : proxy_for(*origin));
  const CURLcode code = curl_easy_perform(curl);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, nullptr);  // closing a connection may still write to it

  if (transfer.error) std::rethrow_exception(transfer.error);
  if (code != CURLE_OK) fail_transfer(*origin, code, detail.data());
  return reply_so_far(curl);
}

std::optional<std::string> origin_of(const std::string& url) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(curl_url(), curl_url_cleanup);
  if (curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) return std::nullopt;
  const auto part = [&](CURLUPart which) {
    char* text = nullptr;
    curl_url_get(parsed.get(), which, &text, CURLU_NO_DEFAULT_PORT);
    return ascii_lower(take_string(text));
  };
  const std::string scheme = part(CURLUPART_SCHEME);
  if (scheme != "https" && scheme != "http") return std::nullopt;
  const std::string port = part(CURLUPART_PORT);
  return fmt::format("{}://{}{}{}", scheme, part(CURLUPART_HOST), port.empty() ? "" : ":", port);
}

std::string url_escape(const std::string& text) {
  return take_string(curl_easy_escape(nullptr, text.c_str(), static_cast<int>(text.size())));
}

}  // namespace temper
