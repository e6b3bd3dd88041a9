#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/error.h"

namespace temper {

// A failure that may pass: a broken connection, a time-out, an overloaded server.
class NetworkError : public Error {
 public:
  explicit NetworkError(const std::string& message, std::optional<int64_t> wait = std::nullopt)
      : Error(ErrorCode::kNetwork, message), wait_s(wait) {}

  std::optional<int64_t> wait_s;  // that the server asks for
};

struct HttpReply {
  int status = 0;
  std::string redirect;                        // an absolute address, or empty
  std::map<std::string, std::string> headers;  // names in lower case

  std::string header(const std::string& name) const;  // empty where absent
  bool succeeded() const { return status == 200 || status == 206; }
};

// The seconds that a reply's RateLimit and Retry-After headers ask a client to wait: the longer of the two.
std::optional<int64_t> requested_wait_s(const HttpReply& reply);

struct HttpRequest {
  std::string url;
  std::string token;
  int64_t timeout_s = 0;
  int64_t first_byte = 0;
  std::optional<int64_t> last_byte;
  // Gets the body of a reply that succeeded, piece by piece. Without it the request is a HEAD.
  std::function<void(const HttpReply&, std::string_view)> receive;
  std::optional<std::string_view> body;  // makes the request a POST
  // To a process of ours: no proxy is used, and `receive` gets the body of a refusal too.
  bool local = false;
  std::function<void()> cancel_check;  // called at least once a second; throws to give up
};

// libcurl, with the proxies and certificates that the environment names. Connections are reused.
class HttpClient {
 public:
  HttpClient();

  // One exchange: redirects are left to the caller, who decides where the token may go.
  HttpReply send(const HttpRequest& request);

 private:
  std::unique_ptr<void, void (*)(void*)> curl_;
};

// "scheme://host", with ":port" unless it is the scheme's own; nullopt unless `url` is an HTTP(S) address.
// Messages show only this much of an address, whose other parts may hold passwords and signatures.
std::optional<std::string> origin_of(const std::string& url);

std::string url_escape(const std::string& text);

}  // namespace temper
