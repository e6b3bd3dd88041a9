#pragma once

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "base/error.h"
#include "base/json.h"
#include "support/support.h"

namespace temper::server {

struct Reply {
  int status = 0;  // 0 if the connection closed first
  std::string head, body;

  Json json() const { return Json::parse(body); }
  Json error() const { return json().at("error"); }

  // The objects of a stream of events, without the last, which must be `[DONE]`.
  std::vector<Json> chunks() const {
    std::vector<Json> chunks;
    size_t at = 0;
    for (size_t end = 0; body.compare(at, 7, "data: {") == 0; at = end + 2) {
      end = body.find("\n\n", at);
      chunks.push_back(Json::parse(body.substr(at + 6, end - at - 6)));  // which insists on valid UTF-8
    }
    EXPECT_EQ(body.substr(at), "data: [DONE]\n\n");
    return chunks;
  }
};

inline std::string request_text(const std::string& line, const std::string& body = "",
                                const std::string& headers = "Host: localhost\r\n") {
  return fmt::format("{} HTTP/1.1\r\n{}Content-Length: {}\r\n\r\n{}", line, headers, body.size(), body);
}

// A connection to a test's own server, byte by byte, so that it can misbehave.
class Client {
 public:
  explicit Client(int port) : socket_(socket(AF_INET, SOCK_STREAM, 0)) {
    std::signal(SIGPIPE, SIG_IGN);
    const timeval cancel_check{.tv_sec = 60};  // a hang becomes a failure
    setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &cancel_check, sizeof cancel_check);
    sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    TEMPER_ASSERT(connect(socket_, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0);
  }
  ~Client() { close(socket_); }
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;

  bool send(std::string_view bytes) const {
    return ::send(socket_, bytes.data(), bytes.size(), 0) == std::ssize(bytes);
  }
  void send_post(const std::string& path, const Json& body) const {
    EXPECT_TRUE(send(request_text("POST " + path, to_text(body))));
  }

  Reply read_head() {
    Reply reply{.head = read_through("\r\n\r\n")};
    if (!reply.head.empty()) reply.status = std::stoi(reply.head.substr(9));
    return reply;
  }

  Reply read() {
    Reply reply = read_head();
    if (const size_t at = reply.head.find("Content-Length: "); at != std::string::npos) {
      reply.body = read_bytes(std::stoul(reply.head.substr(at + 16)));
    } else if (reply.head.find("chunked") == std::string::npos) {
      reply.body = read_bytes(SIZE_MAX);
    } else {
      reply.body = read_chunked_body();
    }
    return reply;
  }

  std::string read_chunked_body() {
    std::string body;
    for (size_t size = 1; size > 0; read_bytes(2)) {
      size = std::stoul(read_through("\r\n"), nullptr, 16);
      body += read_bytes(size);
    }
    return body;
  }

  Reply ask(std::string_view request) {
    EXPECT_TRUE(send(request));
    return read();
  }
  Reply get(const std::string& path) { return ask(request_text("GET " + path)); }
  Reply post(const std::string& path, const Json& body) {
    return ask(request_text("POST " + path, to_text(body)));
  }

  bool was_closed() { return unread_.empty() && !receive(); }

 private:
  bool receive() {
    std::array<char, 16384> bytes{};
    const ssize_t count = recv(socket_, bytes.data(), bytes.size(), 0);
    TEMPER_ASSERT(count >= 0 || errno == ECONNRESET);
    if (count > 0) unread_.append(bytes.data(), count);
    return count > 0;
  }

  std::string read_bytes(size_t count) {
    while (unread_.size() < count && receive()) {
    }
    std::string bytes = unread_.substr(0, count);
    unread_.erase(0, count);
    return bytes;
  }

  std::string read_through(std::string_view end) {
    while (unread_.find(end) == std::string::npos) {
      if (!receive()) return "";
    }
    return read_bytes(unread_.find(end) + end.size());
  }

  int socket_;
  std::string unread_;
};

// Whether `condition` comes to hold. The limit only turns a hang into a failure.
inline bool eventually(const std::function<bool()>& condition) {
  for (int attempt = 0; attempt < 30000 && !condition(); ++attempt)
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  return condition();
}

}  // namespace temper::server
