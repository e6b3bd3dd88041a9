#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace temper {

struct Request {
  std::string method;
  std::string target;
  std::map<std::string, std::string> headers;

  std::string header(const std::string& name) const { return headers.contains(name) ? headers.at(name) : ""; }
};

struct Response {
  int status = 200;  // 0 closes the connection with no answer
  std::map<std::string, std::string>
      headers;  // Content-Length is added unless given; an empty value omits it
  std::string body;
  size_t cut_after = std::string::npos;  // bytes of the body to send before the connection breaks
};

// An HTTP/1.1 server on a free loopback port, which answers one request a connection.
class Server {
 public:
  using Handler = std::function<Response(const Request&)>;

  explicit Server(Handler handler);
  ~Server();
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;

  const std::string& url() const { return url_; }
  std::vector<Request> take_requests();  // those since the last call

 private:
  void answer(int connection);

  Handler handler_;
  int socket_;
  std::string url_;
  std::mutex mutex_;
  std::vector<Request> requests_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace temper
