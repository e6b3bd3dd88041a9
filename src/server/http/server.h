#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/integers.h"

// HTTP/1.1 with a thread for each connection, so that a handler may block.
namespace temper::server {

// A request that is refused. `code` and `param` are those of OpenAI's errors, and may be empty.
class HttpError : public std::runtime_error {
 public:
  HttpError(int status, const std::string& message, std::string code = "", std::string param = "")
      : std::runtime_error(message), status(status), code(std::move(code)), param(std::move(param)) {}

  int status;
  std::string code;
  std::string param;
};

// The client has left, or has stopped reading. Nobody is there to answer.
struct Disconnected : std::exception {};

struct HttpResponse {
  int status = 200;
  std::string content_type = "application/json";
  std::string body;
  std::vector<std::pair<std::string, std::string>> headers;
};

// One request, whose head has been read, and its response. Reads and writes may throw Disconnected.
class Exchange {
 public:
  virtual ~Exchange() = default;

  virtual std::string method() const = 0;
  virtual std::string target() const = 0;
  // A field that is repeated has its values joined by commas.
  virtual std::optional<std::string> header(const char* name) const = 0;
  // The body can be read once, in parts or whole. A client that expects "100 Continue" gets it only then, if
  // the body is not too large.
  virtual void read_body_parts(int64_t max_bytes, const std::function<void(std::string_view)>& take) = 0;
  std::string read_body(int64_t max_bytes) {
    std::string body;
    read_body_parts(max_bytes, [&](std::string_view part) { body += part; });
    return body;
  }

  // The response is either one respond(), or one begin and any number of write()s.
  virtual void respond(const HttpResponse& response) = 0;
  virtual void begin_body(const HttpResponse& head, int64_t bytes) = 0;
  virtual void begin_stream(const std::string& content_type) = 0;
  virtual void write(std::string_view bytes) = 0;

  // Throws Disconnected if the client has closed its side. It does not wait.
  virtual void check_connected() = 0;
};

struct HttpOptions {
  std::string host = "127.0.0.1";                  // an IPv4 or IPv6 address
  int port = 8080;                                 // 0 for any that is free
  int64_t max_connections = 512;                   // others wait to be accepted
  std::chrono::milliseconds idle_timeout{60'000};  // between requests
  // How far the reading of a request, or one write, may fall behind kSlowestBytesPerSecond.
  std::chrono::milliseconds transfer_timeout{30'000};
};

constexpr int64_t kSlowestBytesPerSecond = 64 * kKiB;
constexpr int64_t kMaxHeadBytes = 16 * kKiB;

struct HttpHandlers {
  // Called on several threads at once. An HttpError becomes the response, and any other exception a 500.
  std::function<void(Exchange&)> handle;
  std::function<HttpResponse(const HttpError&)> describe;
};

class HttpServer {
 public:
  // Listens at once, so that a port in use is an Error before any slow work. Clients wait to be served.
  explicit HttpServer(const HttpOptions& options);
  ~HttpServer();

  int port() const;
  std::string url() const;  // "http://127.0.0.1:8080"

  // Serves, once only, until `work` returns or throws. Handlers that are still running are then waited for,
  // but their writes do not block.
  void serve_during(const HttpHandlers& handlers, const std::function<void()>& work);

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
};

}  // namespace temper::server
