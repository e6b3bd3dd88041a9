#include "web/page.h"

#include <array>

namespace temper::web {
namespace {

struct PageFile {
  const char* path;
  const char* text;  // after a #line directive
};

constexpr std::array kPageFiles{
    PageFile{
        "/",
#include "embedded/web/page/index.html.inc"
    },
    PageFile{
        "/page/icon.svg",
#include "embedded/web/page/icon.svg.inc"
    },
    PageFile{
        "/page/style.css",
#include "embedded/web/page/style.css.inc"
    },
    PageFile{
        "/page/access.js",
#include "embedded/web/page/access.js.inc"
    },
    PageFile{
        "/page/adapters.js",
#include "embedded/web/page/adapters.js.inc"
    },
    PageFile{
        "/page/api.js",
#include "embedded/web/page/api.js.inc"
    },
    PageFile{
        "/page/chart.js",
#include "embedded/web/page/chart.js.inc"
    },
    PageFile{
        "/page/chat.js",
#include "embedded/web/page/chat.js.inc"
    },
    PageFile{
        "/page/devices.js",
#include "embedded/web/page/devices.js.inc"
    },
    PageFile{
        "/page/dom.js",
#include "embedded/web/page/dom.js.inc"
    },
    PageFile{
        "/page/exports.js",
#include "embedded/web/page/exports.js.inc"
    },
    PageFile{
        "/page/fields.js",
#include "embedded/web/page/fields.js.inc"
    },
    PageFile{
        "/page/main.js",
#include "embedded/web/page/main.js.inc"
    },
    PageFile{
        "/page/new_run.js",
#include "embedded/web/page/new_run.js.inc"
    },
    PageFile{
        "/page/preview.js",
#include "embedded/web/page/preview.js.inc"
    },
    PageFile{
        "/page/run.js",
#include "embedded/web/page/run.js.inc"
    },
    PageFile{
        "/page/runs.js",
#include "embedded/web/page/runs.js.inc"
    },
    PageFile{
        "/page/upload.js",
#include "embedded/web/page/upload.js.inc"
    },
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
      const std::string_view text = file.text;
      exchange.respond({.content_type = media_type(file.path),
                        .body = std::string(text.substr(text.find('\n') + 1)),
                        .headers = {{"Content-Security-Policy", kContentPolicy},
                                    {"Cache-Control", "no-cache"},
                                    {"Referrer-Policy", "strict-origin"}}});  // the address holds the token
    };
    router.add({.method = "GET", .path = file.path, .handle = send, .needs_key = false, .of_page = true});
  }
}

}  // namespace temper::web
