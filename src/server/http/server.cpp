// Boost.Beast is slow to compile, so this is the only source that includes it.

#include "server/http/server.h"

#include <poll.h>

#include <array>
#include <atomic>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/local/connect_pair.hpp>
#include <boost/asio/local/stream_protocol.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/buffer_body.hpp>
#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/write.hpp>
#include <future>
#include <list>
#include <sstream>
#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "base/scope_exit.h"

namespace temper::server {
namespace {

namespace asio = boost::asio;
namespace beast = boost::beast;
namespace http = beast::http;
using asio::ip::tcp;
using boost::system::error_code;
using std::chrono::milliseconds;
using Clock = std::chrono::steady_clock;

constexpr size_t kReadAheadBytes = 64 * kKiB;
constexpr milliseconds kLingerTime{2000};
constexpr milliseconds kAcceptorPause{100};

// Whether `socket` has one of poll()'s `events` before the deadline, and before `alarm` can be read.
bool becomes_ready(int socket, short events, int alarm, Clock::time_point deadline) {
  std::array<pollfd, 2> watched{{{socket, events, 0}, {alarm, POLLIN, 0}}};
  for (;;) {
    const int64_t left = std::chrono::ceil<milliseconds>(deadline - Clock::now()).count();
    if (left <= 0) return false;
    if (poll(watched.data(), watched.size(), static_cast<int>(left)) > 0) return watched[1].revents == 0;
  }
}

// An Asio stream whose blocking calls have a deadline, which Asio's own lack.
class TimedSocket {
 public:
  TimedSocket(tcp::socket socket, int alarm) : socket_(std::move(socket)), alarm_(alarm) {
    socket_.non_blocking(true);
    socket_.set_option(tcp::no_delay(true));  // a token is a small write, and should not wait for the next
  }

  // Calls fail once they have fallen this far behind kSlowestBytesPerSecond.
  void allow(milliseconds time) {
    allowance_ = time;
    deadline_ = Clock::now() + time;
  }
  bool await(short events) { return becomes_ready(socket_.native_handle(), events, alarm_, deadline_); }
  tcp::socket& untimed() { return socket_; }

  template <class Buffers>
  size_t read_some(const Buffers& buffers, error_code& error) {
    return transfer(POLLIN, error, [&] { return socket_.read_some(buffers, error); });
  }
  template <class Buffers>
  size_t write_some(const Buffers& buffers, error_code& error) {
    return transfer(POLLOUT, error, [&] { return socket_.write_some(buffers, error); });
  }
  template <class Buffers>
  size_t read_some(const Buffers& buffers);  // Beast asks for it, but does not call it

 private:
  template <class Attempt>
  size_t transfer(short events, error_code& error, Attempt attempt) {
    do {
      const size_t bytes = attempt();
      const std::chrono::microseconds earned(bytes * 1'000'000 / kSlowestBytesPerSecond);
      deadline_ = std::min<Clock::time_point>(deadline_ + earned, Clock::now() + allowance_);
      if (error != asio::error::would_block) return bytes;
    } while (await(events));
    error = asio::error::timed_out;
    return 0;
  }

  tcp::socket socket_;
  int alarm_;
  milliseconds allowance_{};
  Clock::time_point deadline_;
};

class Connection final : public Exchange {
 public:
  Connection(tcp::socket socket, int alarm, const HttpOptions& options)
      : socket_(std::move(socket), alarm), options_(options) {}

  void serve(const HttpHandlers& handlers, const std::atomic<bool>& stopping) {
    do {
      socket_.allow(options_.idle_timeout);
      if (buffer_.size() == 0 && !socket_.await(POLLIN)) return;
      serve_request(handlers);
    } while (reusable_ && !stopping);
    linger();
  }

  std::string method() const override { return std::string(request().method_string()); }
  std::string target() const override { return std::string(request().target()); }

  std::optional<std::string> header(const char* name) const override {
    std::optional<std::string> joined;
    for (auto [field, end] = request().equal_range(name); field != end; ++field)
      joined = (joined ? *joined + "," : "") + std::string(field->value());
    return joined;
  }

  void read_body_parts(int64_t max_bytes, const std::function<void(std::string_view)>& take) override {
    const auto too_large = [&] {
      return HttpError(413, fmt::format("the request's body is larger than {}", format_bytes(max_bytes)),
                       "request_too_large");
    };
    if (parser_->content_length().value_or(0) > static_cast<uint64_t>(max_bytes)) throw too_large();
    if (!beast::iequals(header("Content-Encoding").value_or("identity"), "identity"))
      throw HttpError(415, "a compressed body is not supported: send it without Content-Encoding");
    if (!parser_->is_done() && !is_old_http() &&
        beast::iequals(header("Expect").value_or(""), "100-continue"))
      send("HTTP/1.1 100 Continue\r\n\r\n");
    parser_->body_limit(max_bytes);
    const size_t part_bytes =
        std::min<uint64_t>(parser_->content_length().value_or(UINT64_MAX), kReadAheadBytes);
    std::vector<char> part(part_bytes);
    buffer_.reserve(part_bytes);  // or else Beast reads 512 bytes at a time
    while (!parser_->is_done()) {
      auto& room = parser_->get().body();
      room.data = part.data();
      room.size = part.size();
      error_code error;
      http::read(socket_, buffer_, *parser_, error);
      if (error == http::error::body_limit) throw too_large();
      if (error != http::error::need_buffer) check_read(error);
      take({part.data(), part.size() - room.size});
    }
  }

  void respond(const HttpResponse& response) override {
    send(head_of(response, std::ssize(response.body)) + (wants_only_head() ? "" : response.body));
  }

  void begin_body(const HttpResponse& head, int64_t bytes) override { send(head_of(head, bytes)); }

  void begin_stream(const std::string& content_type) override {
    http::response<http::empty_body> head;
    head.set(http::field::cache_control, "no-cache");
    chunked_ = !is_old_http();
    head.chunked(chunked_);
    reusable_ = reusable_ && chunked_;  // or else only closing can end the body
    send(text_of(head, content_type));
  }

  void write(std::string_view bytes) override {
    if (bytes.empty() || wants_only_head()) return;
    send(chunked_ ? fmt::format("{:x}\r\n{}\r\n", bytes.size(), bytes) : std::string(bytes));
  }

  // The end of the stream shows only once what came before it has been read.
  void check_connected() override {
    if (buffer_.size() == kReadAheadBytes) {  // requests sent this far ahead are left unanswered
      buffer_.clear();
      reusable_ = false;
    }
    error_code error;
    buffer_.commit(socket_.untimed().read_some(buffer_.prepare(kReadAheadBytes - buffer_.size()), error));
    if (error && error != asio::error::would_block) throw Disconnected();
  }

 private:
  const http::request<http::buffer_body>& request() const { return parser_->get(); }
  bool is_old_http() const { return request().version() < 11; }
  bool wants_only_head() const { return request().method() == http::verb::head; }

  void serve_request(const HttpHandlers& handlers) {
    answered_ = chunked_ = reusable_ = false;
    std::optional<HttpError> refusal;
    try {
      read_head();
      handlers.handle(*this);
      TEMPER_ASSERT(answered_);
    } catch (const Disconnected&) {
      throw;
    } catch (const HttpError& error) {
      refusal = error;
    } catch (const std::exception& error) {
      warn("a request failed: {}", error.what());
      refusal.emplace(500, error.what());
    }
    if (refusal && answered_) throw Disconnected();  // too late for a status: the body is cut short
    if (refusal) respond(handlers.describe(*refusal));
    if (chunked_ && !wants_only_head()) send("0\r\n\r\n");
  }

  void read_head() {
    parser_.emplace();
    parser_->header_limit(kMaxHeadBytes);
    parser_->body_limit(UINT64_MAX);  // until read_body_parts() sets it
    socket_.allow(options_.transfer_timeout);
    error_code error;
    http::read_header(socket_, buffer_, *parser_, error);
    if (error == http::error::header_limit)
      throw HttpError(431,
                      fmt::format("the request's headers are larger than {}", format_bytes(kMaxHeadBytes)));
    check_read(error);
    if (!beast::iequals(header("Transfer-Encoding").value_or("chunked"), "chunked"))
      throw HttpError(400, "the only Transfer-Encoding that is supported is chunked");
    reusable_ = parser_->keep_alive();
  }

  void check_read(const error_code& error) {
    if (!error) return;
    reusable_ = false;
    if (error == asio::error::timed_out) throw HttpError(408, "the request took too long to arrive");
    if (error == http::error::end_of_stream || error.category() != make_error_code(http::error{}).category())
      throw Disconnected();
    throw HttpError(400, "not a valid HTTP request: " + error.message());
  }

  std::string head_of(const HttpResponse& response, int64_t body_bytes) {
    http::response<http::empty_body> head;
    head.result(response.status);
    head.content_length(body_bytes);
    for (const auto& [name, value] : response.headers) head.set(name, value);
    return text_of(head, response.content_type);
  }

  std::string text_of(http::response<http::empty_body>& head, const std::string& content_type) {
    answered_ = true;
    reusable_ = reusable_ && parser_->is_done();  // an unread body stands before the next request
    head.set(http::field::content_type, content_type);
    head.set("X-Content-Type-Options", "nosniff");
    head.set(http::field::connection, reusable_ ? "keep-alive" : "close");
    std::ostringstream text;
    text << head.base();
    return text.str();
  }

  void send(std::string_view bytes) {
    socket_.allow(options_.transfer_timeout);
    error_code error;
    asio::write(socket_, asio::buffer(bytes.data(), bytes.size()), error);
    if (error) throw Disconnected();
  }

  // Closing while the client still sends would reset the connection, and it might never see our answer.
  void linger() {
    error_code error;
    socket_.untimed().shutdown(tcp::socket::shutdown_send, error);  // NOLINT(bugprone-unused-return-value)
    socket_.allow(kLingerTime);
    buffer_.clear();
    while (!error && socket_.await(POLLIN))
      socket_.untimed().read_some(buffer_.prepare(kReadAheadBytes), error);
  }

  TimedSocket socket_;
  const HttpOptions& options_;
  beast::flat_buffer buffer_{kReadAheadBytes};
  std::optional<http::request_parser<http::buffer_body>> parser_;
  bool reusable_ = false;  // for another request
  bool answered_ = false;
  bool chunked_ = false;
};

}  // namespace

class HttpServer::Listener {
 public:
  explicit Listener(HttpOptions options) : options_(std::move(options)) {
    error_code error;
    const asio::ip::address address = asio::ip::make_address(options_.host, error);
    if (error) throw UsageError(fmt::format("--host: wanted an IP address, got '{}'", options_.host));
    try {
      acceptor_ = tcp::acceptor(context_, {address, static_cast<uint16_t>(options_.port)});
    } catch (const boost::system::system_error& failure) {
      const bool taken = failure.code() == asio::error::address_in_use;
      fail("cannot listen on port {} of {}: {}", options_.port, options_.host,
           taken ? "it is in use; choose another with --port" : failure.code().message());
    }
    acceptor_.non_blocking(true);
    endpoint = acceptor_.local_endpoint();
    asio::local::connect_pair(alarm_, alarm_switch_);
  }

  void serve_during(const HttpHandlers& handlers, const std::function<void()>& work) {
    std::thread accepting([&] {
      while (!stopping_) accept_one(handlers);
    });
    const ScopeExit stop([&] {
      stopping_ = true;
      error_code ignored;
      std::ignore = alarm_switch_.shutdown(asio::socket_base::shutdown_send, ignored);
      accepting.join();
      std::ignore = acceptor_.close(ignored);
      connections_.clear();
    });
    work();
  }

  tcp::endpoint endpoint;

 private:
  void accept_one(const HttpHandlers& handlers) {
    connections_.remove_if([](const std::future<void>& connection) {
      return connection.wait_for(milliseconds(0)) == std::future_status::ready;
    });
    if (std::ssize(connections_) >= options_.max_connections)
      return std::this_thread::sleep_for(kAcceptorPause);
    const int alarm = alarm_.native_handle();
    if (!becomes_ready(acceptor_.native_handle(), POLLIN, alarm, Clock::now() + options_.idle_timeout))
      return;
    try {
      // An exception, such as Disconnected, ends only this connection: the future swallows it.
      connections_.push_back(
          std::async(std::launch::async, [this, &handlers, alarm, socket = acceptor_.accept()]() mutable {
            Connection(std::move(socket), alarm, options_).serve(handlers, stopping_);
          }));
    } catch (const std::runtime_error&) {
      // The client left at once, or the process is out of files or threads until others leave.
      std::this_thread::sleep_for(kAcceptorPause);
    }
  }

  HttpOptions options_;
  asio::io_context context_;  // never run: every call blocks or polls
  tcp::acceptor acceptor_{context_};
  // Shutting the switch makes the alarm readable, which ends every wait.
  asio::local::stream_protocol::socket alarm_{context_}, alarm_switch_{context_};
  std::atomic<bool> stopping_ = false;
  std::list<std::future<void>> connections_;  // destroying one waits for its thread
};

HttpServer::HttpServer(const HttpOptions& options) : listener_(std::make_unique<Listener>(options)) {}
HttpServer::~HttpServer() = default;
int HttpServer::port() const { return listener_->endpoint.port(); }

void HttpServer::serve_during(const HttpHandlers& handlers, const std::function<void()>& work) {
  listener_->serve_during(handlers, work);
}

std::string HttpServer::url() const {
  std::ostringstream text;
  text << "http://" << listener_->endpoint;
  return text.str();
}

}  // namespace temper::server
