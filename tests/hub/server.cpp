#include "hub/server.h"

#include <arpa/inet.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <sstream>
#include <utility>

#include "base/error.h"

namespace temper {
namespace {

Request read_request(int connection) {
  std::string text;
  for (char c = 0; !text.ends_with("\r\n\r\n") && read(connection, &c, 1) == 1;) text += c;
  std::istringstream lines(text);
  Request request;
  lines >> request.method >> request.target;
  for (std::string line; std::getline(lines, line);) {
    if (const size_t colon = line.find(": "); colon != std::string::npos)
      request.headers[line.substr(0, colon)] = line.substr(colon + 2, line.size() - colon - 3);
  }
  return request;
}

}  // namespace

Server::Server(Handler handler) : handler_(std::move(handler)), socket_(socket(AF_INET, SOCK_STREAM, 0)) {
  std::signal(SIGPIPE, SIG_IGN);  // the client hangs up on replies that it refuses
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  socklen_t length = sizeof(address);
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  TEMPER_ASSERT(bind(socket_, generic, length) == 0 && listen(socket_, 8) == 0);
  TEMPER_ASSERT(getsockname(socket_, generic, &length) == 0);
  url_ = fmt::format("http://127.0.0.1:{}", ntohs(address.sin_port));
  thread_ = std::thread([this] {
    while (!stopping_) {
      pollfd waiting{.fd = socket_, .events = POLLIN};
      if (poll(&waiting, 1, 5) != 1) continue;
      const int connection = accept(socket_, nullptr, nullptr);
      answer(connection);
      close(connection);
    }
  });
}

Server::~Server() {
  stopping_ = true;
  thread_.join();
  close(socket_);
}

std::vector<Request> Server::take_requests() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(requests_, {});
}

void Server::answer(int connection) {
  const Request request = read_request(connection);
  const std::scoped_lock lock(mutex_);
  requests_.push_back(request);
  Response response = handler_(request);
  if (response.status == 0) return;
  response.headers.emplace("Content-Length", std::to_string(response.body.size()));
  std::string text = fmt::format("HTTP/1.1 {} Status\r\nConnection: close\r\n", response.status);
  for (const auto& [name, value] : response.headers) {
    if (!value.empty()) text += fmt::format("{}: {}\r\n", name, value);
  }
  text += "\r\n" + (request.method == "HEAD" ? "" : response.body.substr(0, response.cut_after));
  for (std::string_view rest = text; !rest.empty();) {
    const ssize_t count = write(connection, rest.data(), rest.size());
    if (count <= 0) return;
    rest.remove_prefix(count);
  }
}

}  // namespace temper
