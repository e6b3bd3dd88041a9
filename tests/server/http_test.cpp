// The HTTP layer and the router, with routes that need no model.

#include <atomic>
#include <future>

#include "server/client.h"
#include "server/http/router.h"

namespace temper::server {
namespace {

using std::chrono::milliseconds;
using ::testing::Not;

class Site {
 public:
  explicit Site(HttpOptions options = {}, const std::string& key = "")
      : router_(key), http_((options.port = 0, options)) {
    using Rest = const std::string&;
    router_.add({"GET", "/name/*", [](Exchange& exchange, Rest name) { exchange.respond({.body = name}); }});
    router_.add({"GET", "/open", [](Exchange& exchange, Rest) { exchange.respond({}); }, false});
    router_.add({"POST", "/echo",
                 [](Exchange& exchange, Rest) { exchange.respond({.body = exchange.read_body(100)}); }});
    router_.add({"GET", "/bug", [](Exchange&, Rest) { throw std::logic_error("a planted bug"); }});
    router_.add({"GET", "/stream", [](Exchange& exchange, Rest) {
                   exchange.begin_stream("text/plain");
                   for (const char* text : {"one", "", "two"}) exchange.write(text);
                 }});
    add_endless("/flood", [](Exchange& exchange) { exchange.write(std::string(64 * kMiB, 'x')); });
    add_endless("/wait", [](Exchange& exchange) { exchange.check_connected(); });
    thread_ =
        std::thread([this] { http_.serve_during(router_.handlers(), [&] { stop_.get_future().wait(); }); });
  }
  ~Site() {
    stop_.set_value();
    thread_.join();
  }

  int port() const { return http_.port(); }
  Reply ask(std::string_view request) const { return Client(port()).ask(request); }

  std::atomic<int> abandoned = 0;

 private:
  void add_endless(const char* path, void (*step)(Exchange&)) {
    router_.add({"GET", path, [this, step](Exchange& exchange, const std::string&) {
                   exchange.begin_stream("text/plain");
                   try {
                     for (;; std::this_thread::yield()) step(exchange);
                   } catch (const Disconnected&) {
                     ++abandoned;
                     throw;
                   }
                 }});
  }

  Router router_;
  HttpServer http_;
  std::promise<void> stop_;
  std::thread thread_;
};

const std::string kPostHead = "POST /echo HTTP/1.1\r\nHost: localhost\r\n";

TEST(Http, KeepsAConnectionForManyRequestsEvenIfTheyComeAtOnce) {
  const Site site;
  Client client(site.port());
  EXPECT_EQ(client.get("/name/a%2Fb%20c?query").body, "a/b c");
  EXPECT_EQ(client.get("/name/%fg%f").body, "%fg%f");
  EXPECT_EQ(client.get("/stream").body, "onetwo");
  EXPECT_EQ(client.get("/nothing").status, 404);
  client.send(request_text("HEAD /name/abc") + request_text("POST /echo", "1") +
              request_text("POST /echo", "2"));
  EXPECT_THAT(client.read_head().head, HasSubstr("Content-Length: 3"));
  EXPECT_EQ(client.read().body, "1");
  EXPECT_EQ(client.read().body, "2");
  EXPECT_EQ(client.ask(request_text("GET /open", "", "Host: localhost\r\nConnection: close\r\n")).status,
            200);
  EXPECT_TRUE(client.was_closed());
}

TEST(Http, StreamsToAnOldClientWithoutChunks) {
  EXPECT_EQ(Site().ask("GET /stream HTTP/1.0\r\nHost: localhost\r\n\r\n").body, "onetwo");
}

TEST(Http, ReadsAChunkedBodyUpToTheLimit) {
  const Site site;
  const std::string head = kPostHead + "Transfer-Encoding: chunked\r\n\r\n";
  const std::string half = "32\r\n" + std::string(50, 'x') + "\r\n";
  EXPECT_EQ(site.ask(head + half + half + "0\r\n\r\n").body, std::string(100, 'x'));
  EXPECT_EQ(site.ask(head + half + half + "1\r\nx\r\n0\r\n\r\n").status, 413);
}

TEST(Http, SaysContinueOnlyForABodyThatItWillRead) {
  const Site site;
  Client client(site.port());
  client.send(kPostHead + "Expect: 100-continue\r\nContent-Length: 2\r\n\r\n");
  EXPECT_EQ(client.read_head().status, 100);
  EXPECT_EQ(client.ask("hi").body, "hi");
  EXPECT_EQ(client.ask(kPostHead + "Expect: 100-continue\r\nContent-Length: 101\r\n\r\n").status, 413);
  EXPECT_TRUE(client.was_closed());
}

TEST(Http, AClientThatSendsTooMuchStillGetsItsAnswer) {
  const Reply reply = Site().ask(request_text("POST /echo", std::string(16 * kMiB, 'x')));
  EXPECT_EQ(reply.status, 413);
  EXPECT_EQ(reply.error()["message"], "the request's body is larger than 100 B");
}

TEST(Http, AnUnreadBodyIsNeverTakenForARequest) {
  const Site site;
  Client client(site.port());
  EXPECT_EQ(client.ask(request_text("POST /nothing", request_text("GET /open"))).status, 404);
  EXPECT_TRUE(client.was_closed());
}

TEST(Http, RefusesWhatIsMalformedAndServesTheNext) {
  const Site site;
  const std::vector<std::pair<std::string, int>> cases = {
      {"hello\r\n\r\n", 400},
      {std::string("\x16\x03\x01\x02\x00\x01\r\n\r\n", 10), 400},
      {kPostHead + "Content-Length: -1\r\n\r\n", 400},
      {kPostHead + "Content-Length: 1\r\nContent-Length: 2\r\n\r\nab", 400},
      {kPostHead + "Content-Length: 99999999999999\r\n\r\n", 413},
      {kPostHead + "Transfer-Encoding: gzip\r\n\r\n", 400},
      {kPostHead + "Transfer-Encoding: chunked\r\n\r\nzz\r\n", 400},
      {kPostHead + "Transfer-Encoding: chunked\r\n\r\n1;" + std::string(100000, 'x'), 400},
      {kPostHead + "Content-Encoding: gzip\r\nContent-Length: 1\r\n\r\nx", 415},
      {kPostHead + "Long: " + std::string(kMaxHeadBytes, 'x') + "\r\n\r\n", 431},
      {request_text("DELETE /echo"), 405},
      {request_text("GET /bug"), 500}};
  for (const auto& [request, status] : cases) {
    const Reply reply = site.ask(request);
    ASSERT_EQ(reply.status, status) << request.substr(0, 100);
    EXPECT_EQ(reply.error()["type"], status == 500 ? "server_error" : "invalid_request_error");
  }
  EXPECT_THAT(site.ask(request_text("GET /echo")).head, HasSubstr("Allow: POST"));
  EXPECT_EQ(site.ask(request_text("POST /echo", "fine")).body, "fine");
}

TEST(Http, IdleAndSlowConnectionsTimeOut) {
  const Site site({.idle_timeout = milliseconds(300), .transfer_timeout = milliseconds(50)});
  Client idle(site.port()), in_head(site.port()), in_body(site.port());
  in_head.send(kPostHead);
  in_body.send(kPostHead + "Content-Length: 5\r\n\r\nab");
  EXPECT_EQ(in_head.read().status, 408);
  EXPECT_EQ(in_body.read().status, 408);
  EXPECT_TRUE(idle.was_closed());
}

TEST(Http, AClientThatDoesNotReadTimesOut) {
  const Site site({.transfer_timeout = milliseconds(50)});
  const Client client(site.port());
  client.send(request_text("GET /flood"));
  EXPECT_TRUE(eventually([&] { return site.abandoned == 1; }));
}

TEST(Http, SeesAClientLeaveBehindWhatItSentAhead) {
  const Site site;
  {
    Client client(site.port());
    client.send(request_text("GET /wait"));
    client.read_head();
    client.send(std::string(200000, 'x'));
  }
  EXPECT_TRUE(eventually([&] { return site.abandoned == 1; }));
}

TEST(Http, AConnectionBeyondTheLimitWaitsForItsTurn) {
  const Site site({.max_connections = 1, .idle_timeout = milliseconds(200)});
  Client first(site.port());
  EXPECT_EQ(site.ask(request_text("GET /open")).status, 200);
  EXPECT_EQ(first.get("/open").status, 0);  // it had timed out by then
}

TEST(Http, StopsWhileClientsAreIdleOrStuck) {
  std::optional<Site> site(std::in_place, HttpOptions{.idle_timeout = std::chrono::hours(1),
                                                      .transfer_timeout = std::chrono::hours(1)});
  Client idle(site->port()), stuck(site->port());
  stuck.send(request_text("GET /flood"));
  stuck.read_head();
  site.reset();
  EXPECT_TRUE(idle.was_closed());
}

TEST(Http, APortInUseIsAnError) {
  const Site site;
  EXPECT_THAT(error_of([&] { HttpServer({.port = site.port()}); }),
              HasSubstr(fmt::format("port {} of 127.0.0.1: it is in use", site.port())));
}

TEST(Router, WithoutAKeyRefusesOtherHostsAndOrigins) {
  const Site site;
  const auto status = [&](const std::string& headers) {
    return site.ask(request_text("GET /open", "", headers)).status;
  };
  for (const char* host : {"127.0.0.1", "127.0.0.1:8080", "LocalHost:1", "[::1]:8080"})
    EXPECT_EQ(status(fmt::format("Host: {0}\r\nOrigin: http://{0}\r\n", host)), 200) << host;
  for (const char* host : {"", "site.test", "localhost.site.test", "127.0.0.1.site.test:80",
                           "localhost:80@site.test", "localhost\r\nHost: site.test"})
    EXPECT_EQ(status(fmt::format("Host: {}\r\n", host)), 403) << host;
  EXPECT_EQ(status(""), 403);
  for (const char* origin : {"null", "http://site.test", "http://localhost:81", "https://localhost:80"})
    EXPECT_EQ(status(fmt::format("Host: localhost:80\r\nOrigin: {}\r\n", origin)), 403) << origin;
}

TEST(Router, WithAKeyServesOnlyThoseWhoHaveIt) {
  const Site site({}, "sesame");
  const auto ask = [&](const std::string& path, const std::string& field) {
    return site.ask(request_text("GET " + path, "", "Host: site.test\r\nAuthorization: " + field + "\r\n"));
  };
  EXPECT_EQ(ask("/name/x", "Bearer sesame").status, 200);
  EXPECT_EQ(ask("/name/x", "bearer sesame").status, 200);
  EXPECT_EQ(ask("/open", "").status, 200);
  EXPECT_EQ(ask("/nothing", "").status, 401);
  for (const char* field :
       {"", "Bearer", "Bearer sesam", "Bearer sesamesesame", "Bearer Sesame", "Basic sesame"}) {
    const Reply reply = ask("/name/x", field);
    EXPECT_EQ(reply.status, 401) << field;
    EXPECT_EQ(reply.error()["code"], "invalid_api_key");
    EXPECT_THAT(reply.body, Not(HasSubstr("esam")));
  }
}

}  // namespace
}  // namespace temper::server
