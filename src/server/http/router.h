#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "server/http/server.h"

namespace temper::server {

struct Route {
  std::string method;  // GET answers HEAD too
  std::string path;    // a final '*' stands for any text, which the handler gets, percent-decoded
  std::function<void(Exchange& exchange, const std::string& rest)> handle;
  bool needs_key = true;
  bool of_page = false;      // of the web page: even with a key, a foreign host or origin is refused
  bool needs_token = false;  // where the server has no key
};

// Decides who may ask, and finds the route that answers.
class Router {
 public:
  // With an empty key, only requests that name this machine and come from no other site's page are served.
  // With a key, only the page's routes are restricted so, and any IP address or one of `host_names` will do
  // too.
  explicit Router(std::string api_key, std::vector<std::string> host_names = {});

  // A secret that keeps this machine's other users out of a server without a key; empty if it has one. It is
  // sent as a bearer token, never as a cookie, which browsers would also give to any other port of the host.
  const std::string& token() const { return token_; }

  void add(Route route) { routes_.push_back(std::move(route)); }
  // The router must outlive the handlers.
  HttpHandlers handlers() const;

 private:
  void dispatch(Exchange& exchange) const;
  void check_key(const Exchange& exchange) const;
  void check_token(const Exchange& exchange) const;
  void check_own_page(const Exchange& exchange) const;

  std::string api_key_, token_;
  std::vector<std::string> host_names_;
  std::vector<Route> routes_;
};

// 128 random bits.
std::string random_token();

// The percent-decoded value of `name` in the target's query, or empty.
std::string query_value(const Exchange& exchange, std::string_view name);

HttpResponse json_response(const Json& body);
// {"error": {...}}, as OpenAI writes it.
Json error_object(const HttpError& error);

}  // namespace temper::server
