#include "server/http/router.h"

#include <arpa/inet.h>
#include <curl/curl.h>
#include <fmt/format.h>

#include <algorithm>
#include <random>

#include "base/json.h"
#include "base/quote.h"
#include "base/strings.h"

namespace temper::server {
namespace {

std::string percent_decoded(const std::string& text) {
  int length = 0;
  const std::unique_ptr<char, void (*)(void*)> decoded(curl_easy_unescape(nullptr, text.c_str(), 0, &length),
                                                       curl_free);
  if (!decoded) throw std::bad_alloc();
  return {decoded.get(), static_cast<size_t>(length)};
}

// The time depends only on the length of `given`, so it tells nothing of the secret.
bool is_secret(std::string_view given, std::string_view secret) {
  volatile size_t difference = given.size() ^ secret.size();
  for (size_t i = 0; i < given.size(); ++i)
    difference = difference | static_cast<uint8_t>(given[i] ^ secret[i % secret.size()]);
  return difference == 0;
}

std::optional<std::string> bearer_of(const Exchange& exchange) {
  constexpr std::string_view kScheme = "bearer ";
  const std::string field = exchange.header("Authorization").value_or("");
  if (ascii_lower(field.substr(0, kScheme.size())) != kScheme) return std::nullopt;
  return field.substr(kScheme.size());
}

// Any port will do, since a tunnel may change it.
std::string without_port(const std::string& host) {
  const size_t colon = host.find_last_not_of("0123456789");
  return colon < host.size() && host[colon] == ':' ? host.substr(0, colon) : host;
}

bool names_this_machine(const std::string& host) {
  const std::string name = without_port(host);
  return name == "127.0.0.1" || name == "localhost" || name == "[::1]";
}

// An IP address is safe from DNS rebinding, by which another site points its own name here.
bool is_address(const std::string& name) {
  in6_addr address{};
  return name.starts_with('[') && name.ends_with(']')
             ? inet_pton(AF_INET6, name.substr(1, name.size() - 2).c_str(), &address) == 1
             : inet_pton(AF_INET, name.c_str(), &address) == 1;
}

// Any web page can make its visitor's browser send requests here. They then carry the page's origin, or, if
// its owner points its name at this machine, that name as their host.
void check_local(const Exchange& exchange) {
  const std::string host = ascii_lower(exchange.header("Host").value_or(""));
  if (!names_this_machine(host)) {
    throw HttpError(
        403,
        fmt::format("without --api-key, the Host header must be 127.0.0.1 or localhost, not {}", quote(host)),
        "foreign_host");
  }
  if (const auto origin = exchange.header("Origin"); origin && ascii_lower(*origin) != "http://" + host) {
    throw HttpError(403,
                    fmt::format("without --api-key, requests from the origin {} are refused", quote(*origin)),
                    "foreign_origin");
  }
}

HttpResponse error_response(const HttpError& error) {
  HttpResponse response = json_response(error_object(error));
  response.status = error.status;
  if (error.status == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  if (error.status == 429) response.headers.emplace_back("Retry-After", "1");
  return response;
}

std::string path_of(const Exchange& exchange) {
  const std::string target = exchange.target();
  return target.substr(0, target.find('?'));
}

bool matches(std::string_view pattern, std::string_view path) {
  return pattern.ends_with('*') ? path.starts_with(pattern.substr(0, pattern.size() - 1)) : path == pattern;
}

}  // namespace

Router::Router(std::string api_key, std::vector<std::string> host_names)
    : api_key_(std::move(api_key)),
      token_(api_key_.empty() ? random_token() : ""),
      host_names_(std::move(host_names)) {}

HttpHandlers Router::handlers() const {
  return {[this](Exchange& exchange) { dispatch(exchange); }, error_response};
}

void Router::check_key(const Exchange& exchange) const {
  const std::optional<std::string> given = bearer_of(exchange);
  if (!given)
    throw HttpError(401, "this server needs an API key: send 'Authorization: Bearer KEY'", "invalid_api_key");
  if (!is_secret(*given, api_key_)) throw HttpError(401, "the API key is not right", "invalid_api_key");
}

void Router::check_token(const Exchange& exchange) const {
  if (is_secret(bearer_of(exchange).value_or(""), token_)) return;
  throw HttpError(
      401,
      "the page needs the token in the address that `temper serve` printed: open that address, or "
      "send 'Authorization: Bearer TOKEN'",
      "invalid_token");
}

void Router::check_own_page(const Exchange& exchange) const {
  const std::string host = ascii_lower(exchange.header("Host").value_or(""));
  const auto is_allowed = [&](const std::string& with_port) {
    return std::any_of(host_names_.begin(), host_names_.end(),
                       [&](const std::string& name) { return ascii_lower(name) == without_port(with_port); });
  };
  if (!names_this_machine(host) && !is_address(without_port(host)) && !is_allowed(host)) {
    throw HttpError(
        403,
        fmt::format("the page is not served to the host {}: use an IP address, or give --allow-host",
                    quote(host)),
        "foreign_host");
  }
  // A proxy may add TLS, and may put its own target in the Host header.
  if (const auto field = exchange.header("Origin")) {
    const std::string origin = ascii_lower(*field);
    const bool is_proxy = std::any_of(host_names_.begin(), host_names_.end(), [&](const std::string& name) {
      return origin == "https://" + ascii_lower(name);
    });
    if (origin != "http://" + host && origin != "https://" + host && !is_proxy)
      throw HttpError(403, fmt::format("requests from the origin {} are refused", quote(origin)),
                      "foreign_origin");
  }
  // Another site's <img> or <script> sends no origin. Its links may lead to the page itself.
  const std::string site = exchange.header("Sec-Fetch-Site").value_or("none");
  if (site != "none" && site != "same-origin" && path_of(exchange) != "/")
    throw HttpError(403, "requests from other sites are refused", "foreign_origin");
}

void Router::dispatch(Exchange& exchange) const {
  const std::string method = exchange.method() == "HEAD" ? "GET" : exchange.method();
  const std::string path = path_of(exchange);
  const auto route = std::find_if(routes_.begin(), routes_.end(), [&](const Route& each) {
    return each.method == method && matches(each.path, path);
  });
  if (api_key_.empty()) {
    check_local(exchange);
  } else if (route == routes_.end() || route->needs_key) {
    check_key(exchange);
  }
  if (route != routes_.end()) {
    if (route->of_page) check_own_page(exchange);
    if (route->needs_token && api_key_.empty()) check_token(exchange);
    const size_t fixed = route->path.size() - (route->path.ends_with('*') ? 1 : 0);
    return route->handle(exchange, percent_decoded(path.substr(fixed)));
  }

  std::string allowed, known;
  for (const Route& each : routes_) {
    if (matches(each.path, path)) allowed += (allowed.empty() ? "" : ", ") + each.method;
    if (!each.of_page || each.path == "/") known += (known.empty() ? "" : ", ") + each.path;
  }
  if (allowed.empty())
    throw HttpError(404, fmt::format("nothing is at {}; there are {}", quote(path), known), "unknown_url");
  HttpResponse response = error_response(
      {405, fmt::format("{} takes {}, not {}", quote(path), allowed, quote(method)), "method_not_allowed"});
  response.headers.emplace_back("Allow", allowed);
  exchange.respond(response);
}

std::string random_token() {
  std::random_device source;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", source(), source(), source(), source());
}

std::string query_value(const Exchange& exchange, std::string_view name) {
  const std::string target = exchange.target();
  const size_t mark = target.find('?');
  if (mark == std::string::npos) return "";
  for (const std::string_view field : split(std::string_view(target).substr(mark + 1), '&')) {
    if (!field.starts_with(std::string(name) + "=")) continue;
    std::string value(field.substr(name.size() + 1));
    std::ranges::replace(value, '+', ' ');
    return percent_decoded(value);
  }
  return "";
}

HttpResponse json_response(const Json& body) { return {.body = to_text(body)}; }

Json error_object(const HttpError& error) {
  const auto text_or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  const char* type = error.status >= 500   ? "server_error"
                     : error.status == 429 ? "rate_limit_error"
                                           : "invalid_request_error";
  return {{"error",
           {{"message", error.what()},
            {"type", type},
            {"param", text_or_null(error.param)},
            {"code", text_or_null(error.code)}}}};
}

}  // namespace temper::server
