#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <thread>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "base/error.h"
#include "base/interrupt.h"
#include "base/json.h"
#include "base/log.h"
#include "cli/commands.h"
#include "infer/text/generator.h"
#include "jobs/tune.h"
#include "quant/type_choices.h"
#include "server/openai/routes.h"
#include "text/files/text_config.h"
#include "web/site.h"

namespace temper::cli {
namespace {

constexpr const char* kLocalAddress = "127.0.0.1";
constexpr const char* kDefaultWorkspace = "runs";
constexpr const char* kBaseName = "base";   // where MODEL's own name is its tune's
constexpr int64_t kSpareConnections = 256;  // beyond one for each place in the queue
constexpr rlim_t kOpenFiles = 10240;        // the most that macOS always grants

struct ServeOptions {
  ModelOptions model;                 // without its adapter; it may have no name
  std::vector<std::string> adapters;  // NAME=DIR, or a DIR that goes on MODEL
  server::HttpOptions http;
  server::QueueLimits queue;
  std::string api_key;
  std::string workspace;
  std::vector<std::string> host_names;
  bool for_page = false;
  std::optional<int64_t> context, cache_tokens;
  int64_t streams = 32;

  void declare(OptionTable& table) {
    const auto add = table.section({"Server"});
    add("host", http.host, "The IPv4 or IPv6 address to listen on; any but the default needs a key",
        {.placeholder = "ADDRESS"});
    add("port", http.port, "0 picks a free one", {.range = {0, 65535}});
    add("api-key", api_key, "Serve only requests that bring this key",
        {.placeholder = "KEY", .variable = "TEMPER_API_KEY"});
    add("workspace", workspace, "The only folder that the page reads and writes",
        {.placeholder = "DIR", .path = PathRole::kPath, .usual = kDefaultWorkspace});
    add("allow-host", host_names, "With a key, also serve the page under this name", {.placeholder = "NAME"});
    add("for-page", for_page, "As the child of another server, end with standard input",
        {.shown = Shown::kNowhere});
    declare_model_name(table, model.model);
    table.at("model").required = false;
    table.declare_needing("model", [&] {
      add("adapter", adapters, "Also serve this adapter, to requests whose model is NAME",
          {.placeholder = "NAME=DIR"});
      add("context", context, "Tokens of a prompt and its answer",
          {.range = {2, kMaxTokens}, .usual = "the model's context, up to 8192"});
      add("streams", streams, "Answers to generate side by side", {.range = {1, 1024}});
      add("kv-tokens", cache_tokens, "The KV cache that they share",
          {.range = {2, kMaxTokens}, .usual = "from the free memory"});
      add("max-queue", queue.waiting, "Answers that may wait for their turn", {.range = {0, 4096}});
      declare_quantize(table, model.quantize);
      model.plan.declare(table, Task::kGenerate);
      model.plan.declare_precision(table);
    });
    model.text.declare(table);
    model.device.declare(table);
  }
};

server::HttpOptions listening_options(const ServeOptions& options) {
  server::HttpOptions http = options.http;
  if (http.host == "localhost") http.host = kLocalAddress;
  if (http.host != kLocalAddress && options.api_key.empty()) {
    fail(ErrorCode::kUsage, "--host {} needs --api-key or TEMPER_API_KEY: only {} is served without a key",
         http.host, kLocalAddress);
  }
  if (!std::all_of(options.api_key.begin(), options.api_key.end(),
                   [](char c) { return c > ' ' && c <= '~'; }))
    fail(ErrorCode::kUsage, "the API key must be printable ASCII without spaces, or no client could send it");
  if (!options.host_names.empty() && options.api_key.empty())
    fail(ErrorCode::kUsage, "--allow-host needs --api-key or TEMPER_API_KEY");
  http.max_connections = options.streams + options.queue.waiting + kSpareConnections;
  return http;
}

// Each connection is an open file, and a Mac's shell starts with a limit of 256.
void raise_open_file_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = std::clamp(kOpenFiles, limit.rlim_cur, limit.rlim_max);
  setrlimit(RLIMIT_NOFILE, &limit);
}

struct NamedAdapter {
  std::string name;
  Path folder;
};

struct AdapterChoice {
  std::string own;  // MODEL's, as with other commands
  std::vector<NamedAdapter> named;
};

AdapterChoice parse_adapters(const std::vector<std::string>& arguments) {
  AdapterChoice choice;
  for (const std::string& argument : arguments) {
    const size_t equals = argument.find('=');
    if (equals == std::string::npos && choice.own.empty()) {
      choice.own = argument;
    } else if (equals == std::string::npos || equals == 0 || equals + 1 == argument.size()) {
      fail(ErrorCode::kUsage, "--adapter: wanted NAME=DIR, got '{}'", argument);
    } else {
      choice.named.push_back({argument.substr(0, equals), adapter_meant_by(argument.substr(equals + 1))});
    }
  }
  return choice;
}

ModelSource with_adapter(ModelSource source, const std::optional<Path>& adapter) {
  source.set_adapter(adapter);
  source.base_is_implied = false;
  return source;
}

bool read_alike(const TextCodec& a, const TextCodec& b) {
  const auto traits = [](const TextCodec& codec) {
    const TextOptions& options = codec.options();
    return std::tie(codec.config().tokenizer_source, codec.chat_template_source(), options.system,
                    options.thinking, options.rows_think, options.chat_template_kwargs,
                    options.special_tokens);
  };
  return traits(a) == traits(b);
}

// Numbered as Generator numbers the adapters. Each has its own text and sampling, as with other commands.
std::vector<server::ServedModel> name_models(const ServeOptions& options, const ModelSource& source,
                                             const std::vector<NamedAdapter>& adapters) {
  std::vector<server::ServedModel> models;
  size_t count = 0;
  TokenizerCache tokenizers;
  const auto add = [&](const std::string& name, const ModelSource& own) {
    auto codec = std::make_shared<const TextCodec>(open_codec(own, options.model.text, &tokenizers));
    for (const server::ServedModel& other : models) {
      if (other.name == name) fail(ErrorCode::kUsage, "two models would be named '{}'", name);
      if (read_alike(*other.codec, *codec)) codec = other.codec;
    }
    SamplingSettings sampling = stated_sampling(own);
    if (options.for_page) {  // the page has the defaults of `chat`, and not OpenAI's
      const SamplingOptions usual = sampling.over({});
      sampling = {usual.temperature, usual.top_k, usual.top_p, usual.min_p, usual.repetition_penalty};
    }
    models.push_back({name, own.adapter ? std::optional(count++) : std::nullopt, codec, sampling});
  };
  std::string name = options.model.model;
  while (name.size() > 1 && name.ends_with('/')) name.pop_back();
  add(name, source);
  if (source.adapter) add(kBaseName, with_adapter(source, std::nullopt));
  for (const NamedAdapter& adapter : adapters) add(adapter.name, with_adapter(source, adapter.folder));
  return models;
}

// By default a tune gets the base that it was trained on, as with other commands. Here all share one.
PlanOptions shared_plan(const ModelOptions& options, const ModelSource& source, const ModelSpec& model,
                        const std::vector<NamedAdapter>& adapters) {
  PlanOptions plan = plan_options(options, source, model);
  if (!options.quantize.empty() || stored_quantization(model)) return plan;
  std::optional<Path> decided_by = source.adapter;
  for (const NamedAdapter& adapter : adapters) {
    const std::optional<DType> wanted = resolve_quantization("", with_adapter(source, adapter.folder), model);
    if (decided_by && wanted != plan.quantize) {
      fail(
          "{} was trained with --quantize {} and {} with {}, but they share one base: choose with --quantize",
          decided_by->string(), quantization_name(plan.quantize), adapter.folder, quantization_name(wanted));
    }
    plan.quantize = wanted;
    decided_by = adapter.folder;
  }
  return plan;
}

// Whoever is given a key to ask a model is not also given the machine, unless --workspace says so.
web::SiteOptions site_options(const ServeOptions& options) {
  web::SiteOptions site{.device = options.model.device};
  if (options.workspace.empty() && !options.model.model.empty() && !options.api_key.empty()) return site;
  site.workspace =
      fs::absolute(options.workspace.empty() ? kDefaultWorkspace : options.workspace).lexically_normal();
  if (fs::exists(*site.workspace) && !fs::is_directory(*site.workspace)) {
    if (!options.workspace.empty() || options.model.model.empty())
      fail("{}: the workspace must be a folder; choose another with --workspace", site.workspace->string());
    site.workspace.reset();
  }
  return site;
}

std::string page_url(const server::HttpServer& http, const server::Router& router) {
  return http.url() + (router.token().empty() ? "/" : "/?token=" + router.token());
}

std::string describe_page(const server::HttpServer& http, const server::Router& router,
                          const web::SiteOptions& site) {
  return fmt::format("The web page is at {} {}", page_url(http, router),
                     site.workspace ? "with the workspace " + site.workspace->string()
                                    : "and can train only if --workspace is given");
}

Json address_of(const server::HttpServer& http, const server::Router& router, const web::SiteOptions& site) {
  return {{"url", http.url()},
          {"page_url", page_url(http, router)},
          {"port", http.port()},
          {"workspace", site.workspace ? Json(site.workspace->string()) : Json()},
          {"models", Json::array()}};
}

// Ends the process when its parent does, since that always closes the pipe on standard input.
void end_with_input() {
  std::thread([] {
    while (std::getchar() != EOF) {
    }
    _exit(kInterruptedStatus);
  }).detach();
}

int serve_page_alone(const ServeOptions& options, server::HttpServer& http, const web::SiteOptions& wanted,
                     bool json) {
  server::Router router(options.api_key, options.host_names);
  server::add_openai_routes(router, std::make_shared<server::Service>());
  const InterruptWatch watch;
  print((json ? to_text(address_of(http, router, wanted)) : describe_page(http, router, wanted)) + "\n");
  web::serve_site(http, router, wanted, [] {
    while (!interrupted()) std::this_thread::sleep_for(std::chrono::milliseconds(100));
  });
  return kInterruptedStatus;
}

void announce(const server::HttpServer& http, const server::Router& router,
              const std::vector<server::ServedModel>& models, const EngineLimits& limits,
              const web::SiteOptions& site, bool json) {
  Json names = Json::array();
  for (const server::ServedModel& model : models) names.push_back(model.name);
  inform("Up to {} answers at a time, each with a context of {} tokens, share a KV cache of {}",
         limits.streams, limits.context, limits.cache_tokens);
  if (!json) {  // a script's log, which others may read, gets no token
    inform("{}", describe_page(http, router, site));
    return print(fmt::format("Serving {} at {}/v1\n", to_text(names), http.url()));
  }
  Json address = address_of(http, router, site);
  address.update({{"models", names},
                  {"context", limits.context},
                  {"kv_tokens", limits.cache_tokens},
                  {"streams", limits.streams}});
  print_json(address);
}

int run_serve(const ServeOptions& options, bool json) {
#ifdef __GLIBC__
  // Otherwise the connections' threads spread over many heaps, each of which keeps the most that it ever
  // held.
  mallopt(M_ARENA_MAX, 1);
#endif
  raise_open_file_limit();
  const AdapterChoice adapters = parse_adapters(options.adapters);
  server::HttpServer http(listening_options(options));
  web::SiteOptions wanted = site_options(options);
  if (options.model.model.empty()) return serve_page_alone(options, http, wanted, json);
  if (options.for_page) end_with_input();

  GeneratorOptions generation{.streams = options.streams, .cache_tokens = options.cache_tokens};
  const ModelSource source = find_model(options.model.model, adapters.own, ModelFiles::kAll);
  const std::vector<server::ServedModel> models = name_models(options, source, adapters.named);
  const TextCodec& codec = *models.front().codec;

  const DecoderConfig config = source.config();
  for (const NamedAdapter& adapter : adapters.named)
    generation.adapters.push_back(read_adapter(adapter.folder, config));
  generation.context = resolve_context(options.context, config);
  ModelSpec model = open_model(source, config);
  for (const NamedAdapter& adapter : adapters.named)
    expect_trained_base(with_adapter(source, adapter.folder), model);
  generation.plan = shared_plan(options.model, source, model, adapters.named);
  const auto backend = open_device(options.model.device);
  const Generator generator(*backend, model, &codec, generation);
  generator.engine->claim_cache();

  server::EngineLoop loop(*generator.engine, options.queue);
  server::Router router(options.api_key, options.host_names);
  server::add_openai_routes(router, std::make_shared<server::Service>(loop, models));
  wanted.model = source.name;
  wanted.base_name = source.adapter ? kBaseName : models.front().name;
  wanted.has_chat_template = codec.has_chat_template();
  for (const server::ServedModel& each : models) {
    if (const auto& system = each.codec->options().system) wanted.system_messages[each.name] = *system;
  }
  const InterruptWatch watch;
  announce(http, router, models, generator.engine->limits(), wanted, json);
  web::serve_site(http, router, wanted, [&] { loop.run(interrupted); });
  return kInterruptedStatus;
}

}  // namespace

Command serve_command() { return {"serve", "Serve the web page, and OpenAI's API for a model", run_serve}; }

}  // namespace temper::cli
