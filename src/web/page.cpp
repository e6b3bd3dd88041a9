#include "web/page.h"

namespace temper::web {
namespace {

struct PageFile {
  std::string_view name;
  std::string_view text;  // after a #line directive
};

const PageFile kPageFiles[] = {
#include "embedded/web/page.inc"
};

// Trusted Types make the browser refuse any string as markup.
constexpr const char* kContentPolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

std::string media_type(std::string_view path) {
  const char* type = path.ends_with(".js")    ? "text/javascript"
                     : path.ends_with(".css") ? "text/css"
                     : path.ends_with(".svg") ? "image/svg+xml"
                                              : "text/html";
  return std::string(type) + "; charset=utf-8";
}

}  // namespace

void add_page_files(server::Router& router) {
  for (const PageFile& file : kPageFiles) {
    const auto send = [file](server::Exchange& exchange, const std::string&) {
      exchange.respond({.content_type = media_type(file.name),
                        .body = std::string(file.text.substr(file.text.find('\n') + 1)),
                        .headers = {{"Content-Security-Policy", kContentPolicy},
                                    {"Cache-Control", "no-cache"},
                                    {"Referrer-Policy", "strict-origin"}}});  // the address holds the token
    };
    const std::string path = file.name == "index.html" ? "/" : "/page/" + std::string(file.name);
    router.add({.method = "GET", .path = path, .handle = send, .needs_key = false, .of_page = true});
  }
}

}  // namespace temper::web
