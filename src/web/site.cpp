#include "web/site.h"

#include <atomic>
#include <csignal>
#include <thread>

#include "backend/devices/sensors.h"
#include "base/error_json.h"
#include "base/log.h"
#include "base/quote.h"
#include "base/scope_exit.h"
#include "base/strings.h"
#include "base/version.h"
#include "quant/type_choices.h"
#include "system/system_files.h"
#include "web/catalogue.h"
#include "web/chat.h"
#include "web/runs.h"
#include "web/transfers.h"

namespace temper::web {
namespace {

using server::Exchange;
using server::HttpError;
using server::query_value;

constexpr int64_t kMaxRequestBytes = 256 * kKiB;
constexpr int64_t kPreviewRows = 12;
constexpr int kMostCommands = 4;  // previews and plans at one time
constexpr std::chrono::milliseconds kQueuePeriod{200};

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

// The files of src/web/page hold nothing of the user's, so they need no key.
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

Json read_object(Exchange& exchange) {
  Json body = parse_json(exchange.read_body(kMaxRequestBytes), "the request");
  if (!body.is_object()) fail("the request: wanted a JSON object");
  return body;
}

std::vector<std::string> own_models_of(const SiteOptions& options) {
  return Path(options.model).is_absolute() ? std::vector{options.model} : std::vector<std::string>();
}

enum class Access {
  kPrivate,  // the key, or without one the token
  kAsApi,    // the key, if there is one
  kOpen,
};

// Holds one of kMostCommands places until the result is destroyed.
auto take_slot(std::atomic<int>& taken) {
  if (++taken <= kMostCommands) return ScopeExit([&taken] { --taken; });
  --taken;
  throw HttpError(429, fmt::format("{} previews or plans are being made already", kMostCommands));
}

class Site {
 public:
  Site(server::Router& router, const SiteOptions& options)
      : router_(router),
        options_(options),
        workspace_(options.workspace.value_or("."), own_models_of(options)),
        chat_(workspace_, command_maker()),
        queue_(workspace_, command_maker(), [this](const std::string& device) { chat_.unload(device); }) {
    std::signal(SIGCHLD, SIG_DFL);  // where it is ignored, a child's status is lost
    add_page_files(router);
    add("GET", "/api/about", [this](Exchange&) {
      return Json{{"version", version()},
                  {"workspace", options_.workspace ? Json(workspace_.root().string()) : Json()},
                  {"export_types", types_by_format()},
                  {"served_base", options_.base_name},
                  {"served_has_template", options_.has_chat_template},
                  {"served_systems", options_.system_messages}};
    });
    add("GET", "/api/devices", [this](Exchange& exchange) { return read_devices(exchange); }, Access::kAsApi);
    if (!options.workspace) return;
    add("GET", "/api/choices", [this](Exchange&) { return choices(); });
    add("POST", "/api/preview", [this](Exchange& exchange) { return preview(exchange); });
    add("POST", "/api/plan", [this](Exchange& exchange) { return plan(exchange); });
    add_runs();
    add_transfers();
    for (const std::string route : {"/v1/chat/completions", "/v1/completions"}) {
      add_raw("POST", "/api/run" + route, [this, route](Exchange& exchange, const std::string&) {
        const std::string device = device_id(query_value(exchange, "device"), exchange);
        chat_.relay(run_of(exchange), query_value(exchange, "adapter"), device, route, exchange,
                    cancel_check(exchange));
      });
    }
  }

  void keep_queue() {
    for (std::string last_problem; options_.workspace && !stopping;
         std::this_thread::sleep_for(kQueuePeriod)) {
      try {
        chat_.unload_if_idle();
        queue_.advance();
      } catch (const std::exception& error) {
        if (std::exchange(last_problem, error.what()) != error.what()) warn("the queue: {}", error.what());
      }
    }
    chat_.unload();
  }

  std::atomic<bool> stopping = false;

 private:
  // An Error from `handle` is the request's fault: status 400, with the Error's code.
  void add_raw(const char* method, const std::string& path,
               const std::function<void(Exchange&, const std::string&)>& handle,
               Access access = Access::kPrivate) {
    const auto guarded = [handle](Exchange& exchange, const std::string& rest) {
      try {
        handle(exchange, rest);
      } catch (const Error& error) {
        throw HttpError(400, error.what(), code_name(error.code()));
      }
    };
    router_.add({.method = method,
                 .path = path,
                 .handle = guarded,
                 .needs_key = access != Access::kOpen,
                 .of_page = true,
                 .needs_token = access == Access::kPrivate});
  }

  void add(const char* method, const std::string& path, const std::function<Json(Exchange&)>& answer,
           Access access = Access::kPrivate) {
    const auto respond = [answer](Exchange& exchange, const std::string&) {
      server::HttpResponse response = server::json_response(answer(exchange));
      response.headers.emplace_back("Cache-Control", "no-store");
      exchange.respond(response);
    };
    add_raw(method, path, respond, access);
  }

  void add_action(const char* method, const std::string& path, const std::function<void(Exchange&)>& act) {
    add(method, path, [act](Exchange& exchange) {
      act(exchange);
      return Json::object();
    });
  }

  void add_runs() {
    add("GET", "/api/runs", [this](Exchange&) { return list_runs(workspace_, queue_); });
    add("GET", "/api/run", [this](Exchange& exchange) {
      return describe_run(workspace_, queue_, query_value(exchange, "run"));
    });
    add("GET", "/api/run/metrics", [this](Exchange& exchange) {
      return read_metrics(workspace_.path_of(run_of(exchange)), query_value(exchange, "cursor"));
    });
    add_action("PUT", "/api/run", [this](Exchange& exchange) {
      const Json recipe = read_object(exchange);
      queue_.add_run(query_value(exchange, "run"), recipe, device_id(text_at(recipe, "device"), exchange));
    });
    add_action("DELETE", "/api/run", [this](Exchange& exchange) { queue_.remove(run_of(exchange)); });
    add_action("POST", "/api/run/stop", [this](Exchange& exchange) {
      queue_.stop(run_of(exchange), query_value(exchange, "export"));
    });
    add_action("POST", "/api/run/resume", [this](Exchange& exchange) {
      QueuedJob job = resuming_job(workspace_, queue_, query_value(exchange, "run"));
      job.device = device_id(has_device(job.device, exchange) ? job.device : "", exchange);
      queue_.submit(std::move(job));
    });
    add_action("POST", "/api/run/export", [this](Exchange& exchange) {
      const Json wanted = read_object(exchange);
      queue_.submit({.run = run_of(exchange),
                     .export_folder = export_folder(wanted),
                     .request = wanted,
                     .device = wanted.value("check", Json()) == true ? device_id("", exchange) : ""});
    });
  }

  void add_transfers() {
    add_action("PUT", "/api/upload", [this](Exchange& exchange) {
      receive_upload(workspace_, query_value(exchange, "batch"), query_value(exchange, "name"), exchange);
    });
    add_action("POST", "/api/upload", [this](Exchange& exchange) {
      finish_batch(workspace_, query_value(exchange, "batch"), query_value(exchange, "name"),
                   parse_count(query_value(exchange, "files")).value_or(0));
    });
    add_action("DELETE", "/api/upload",
               [this](Exchange& exchange) { remove_batch(workspace_, query_value(exchange, "batch")); });
    add_raw("GET", "/api/image", [this](Exchange& exchange, const std::string&) {
      send_image(workspace_.path_of(query_value(exchange, "name")), exchange);
    });
    add("POST", "/api/run/download", [this](Exchange& exchange) {
      const std::string run = run_of(exchange), part = query_value(exchange, "part");
      const std::string name = part.empty() ? run : run + "/" + part;
      workspace_.input(name);
      const std::string title =
          Path(run).filename().string() + (part.empty() ? "" : "-" + Path(part).filename().string());
      return Json{{"url", "/download/" + tickets_.issue(name, title)}};
    });
    const auto download = [this](Exchange& exchange, const std::string& token) {
      const Tickets::Ticket ticket = tickets_.find(token);
      send_download(workspace_.path_of(ticket.name), ticket.title, exchange);
    };
    add_raw("GET", "/download/*", download, Access::kOpen);
  }

  std::string run_of(const Exchange& exchange) const {
    std::string run = query_value(exchange, "run");
    check_run_exists(workspace_, queue_, run);
    return run;
  }

  CancelCheck cancel_check(Exchange& exchange) const {
    return [this, &exchange] {
      if (stopping) throw HttpError(503, "the server is stopping");
      exchange.check_connected();
    };
  }

  CommandMaker command_maker() const {
    return [this](Arguments arguments, const std::string& device) {
      const DeviceOptions& given = options_.device;
      arguments.emplace_back("--json");
      if (!device.empty()) arguments.push_back("--device=" + device);
      if (arguments[0] != "preview") {
        if (given.threads > 0) arguments.push_back(fmt::format("--threads={}", given.threads));
        if (given.portable) arguments.emplace_back("--portable");
        if (given.allow_cpu_fallback) arguments.emplace_back("--allow-cpu-fallback");
      }
      return Command{program_, workspace_.root(), std::move(arguments)};
    };
  }

  // The command's result, with its log under the key "log".
  Json result_of(const Command& command, Exchange& exchange) const {
    Child child(command);
    Json result;
    while (std::optional<Json> message = child.read_message(cancel_check(exchange))) result = *message;
    child.check_status();
    result["log"] = to_json(child.log());
    return result;
  }

  // A child asks, so that the server itself starts no vendor's driver.
  Json survey(Exchange& exchange) {
    const std::scoped_lock lock(survey_mutex_);
    if (survey_.is_null()) {
      Command command = command_maker()({"devices"}, options_.device.device);
      command.folder.clear();
      survey_ = result_of(command, exchange);
      survey_.erase("log");
    }
    return survey_;
  }

  bool has_device(const std::string& id, Exchange& exchange) {
    const Json devices = survey(exchange).at("devices");
    return std::any_of(devices.begin(), devices.end(),
                       [&](const Json& device) { return device.at("id") == id; });
  }

  std::string device_id(const std::string& wanted, Exchange& exchange) {
    if (wanted.empty()) return survey(exchange).at("selected");
    if (!has_device(wanted, exchange)) fail(ErrorCode::kNotFound, "there is no device {}", quote(wanted));
    return wanted;
  }

  Json read_devices(Exchange& exchange) {
    Json all = survey(exchange);
    for (Json& device : all.at("devices")) device.update(to_json(sensors_.read(device.at("id"))));
    return all;
  }

  Json choices() const {
    Catalogue found = catalogue_of(workspace_);
    add_cached_models(found);
    Json uploads = Json::array();
    if (const Path folder = workspace_.root() / kUploadFolder; is_plain_folder(folder)) {
      for (const Path& entry : listed_entries(folder)) uploads.push_back(entry.filename().string());
    }
    Json labels;
    for (const TypeTraits& type : quantize_choices()) labels[type.name] = type.quantize_label;
    return {{"served", options_.model.empty() ? Json() : Json(options_.model)},
            {"models", {{"text", found.text_models}, {"image", found.image_models}}},
            {"data", {{"text", found.text_data}, {"image", found.image_folders}}},
            {"templates", found.templates},
            {"uploads", uploads},
            {"options", form_options()},
            {"quantize_labels", labels},
            {"max_upload_bytes", kMaxUploadBytes}};
  }

  // The command has read all of the data before its first line, and is ended after the last that is wanted.
  Json preview(Exchange& exchange) {
    const Arguments arguments = recipe_arguments("preview", workspace_, read_object(exchange));
    const int64_t first = parse_count(query_value(exchange, "first")).value_or(0);
    const auto slot = take_slot(commands_);
    Child child(command_maker()(arguments, ""));
    Json rows = Json::array();
    bool more = false;
    for (int64_t number = 0; !more; ++number) {
      std::optional<Json> message = child.read_message(cancel_check(exchange));
      if (!message) break;
      more = number - first >= kPreviewRows;
      if (more || number < first) continue;
      Json& row = *message;
      if (row.contains("ids")) row["tokens"] = row.at("ids").size();
      for (const char* repeated : {"ids", "text", "trained"}) row.erase(repeated);
      row["file"] = Path(text_at(row, "file")).lexically_normal().string();
      rows.push_back(std::move(row));
    }
    if (!more) child.check_status();
    return {{"rows", rows}, {"more", more}, {"page_rows", kPreviewRows}, {"log", to_json(child.log())}};
  }

  Json plan(Exchange& exchange) {
    const Json recipe = read_object(exchange);
    Arguments arguments = recipe_arguments("train", workspace_, recipe);
    arguments.emplace_back("--dry-run");
    const std::string device = device_id(text_at(recipe, "device"), exchange);
    const auto slot = take_slot(commands_);
    chat_.unload(device);  // as the run will
    return result_of(command_maker()(arguments, device), exchange);
  }

  server::Router& router_;
  SiteOptions options_;
  Path program_ = program_file();
  Workspace workspace_;
  ChatHost chat_;
  JobQueue queue_;
  Tickets tickets_;
  Sensors sensors_;
  std::atomic<int> commands_ = 0;
  std::mutex survey_mutex_;
  Json survey_;
};

}  // namespace

void serve_site(server::HttpServer& http, server::Router& router, const SiteOptions& options,
                const std::function<void()>& work) {
  Site site(router, options);
  http.serve_during(router.handlers(), [&] {
    std::thread keeper([&] { site.keep_queue(); });
    const ScopeExit stop([&] {
      site.stopping = true;
      keeper.join();
    });
    work();
  });
}

}  // namespace temper::web
