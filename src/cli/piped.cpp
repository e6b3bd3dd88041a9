#include "cli/piped.h"

#include <iostream>

#include "base/error_json.h"
#include "base/interrupt.h"
#include "base/json.h"
#include "base/log.h"
#include "cli/answers.h"
#include "jobs/tune.h"
#include "ranks/launcher.h"

namespace temper::cli {
namespace {

constexpr int64_t kMaxRequestBytes = 16 * kMiB;
// A report waits for Python's interpreter lock, so where nobody reads the text they are only for Ctrl-C.
constexpr double kUnreadReportSeconds = 0.1;

// Whether the work is to go on.
bool report_to_caller(const Json& value) {
  try {
    print_json({{"report", value}});
  } catch (const Error&) {
    return false;  // the caller is gone
  }
  std::string line;
  return std::getline(std::cin, line) && line == "go";
}

void answer_caller(const std::string& line, Engine& engine, const TextCodec& codec, const std::string& model,
                   const SamplingSettings& stated, const GenerateParser& parse) {
  if (std::ssize(line) > kMaxRequestBytes) fail("the prompt is over {}", format_bytes(kMaxRequestBytes));
  const Json request = parse_json(line, "the prompt");
  GenerateOptions options = parse(request.at("flags").get<std::vector<std::string>>());
  options.model.model = model;
  options.sampling = stated.over(options.sampling);
  if (const TextOptions& text = options.model.text;
      !text.inherit_system || text.thinking || text.chat_template || !text.special_tokens.empty())
    throw UsageError("--no-system, --thinking, --chat-template and --special-tokens are for loading a model");
  const Json& given = request.at("prompt");
  if (given.is_string()) {
    options.prompt = given.get<std::string>();
  } else if (options.raw || options.model.text.system) {
    throw UsageError("--raw and --system go with a text, not with a list of messages");
  }
  const std::vector<int32_t> prompt =
      given.is_string() ? encode_prompt(options, codec)
                        : naming("the prompt", [&] { return codec.encode_chat_prompt(given); });
  check_prompt_fits(prompt, engine.limits().context);

  const bool stream = request.at("stream").get<bool>();
  Stopwatch since_report;
  answer(engine, prompt, options, 0, true, [&](const std::string& text) {
    if ((!stream || text.empty()) && since_report.seconds() < kUnreadReportSeconds) return true;
    since_report = {};
    return report_to_caller(text);
  });
}

}  // namespace

int run_piped_train(TrainOptions options) {
  if (is_one_of_ranks()) {  // only rank 0 would get a result
    fail("under mpirun, train with the `temper` command; TEMPER_MPI=off makes each script a run of its own");
  }
  options.on_step = [](const Json& metrics) {
    if (!report_to_caller(metrics)) request_interrupt();
  };
  return run_train(options, true);
}

int run_piped_chat(const GenerateOptions& options, const GenerateParser& parse) {
  const ModelSource source = find_model(options.model.model, options.model.adapter, ModelFiles::kAll);
  const DecoderConfig config = source.config();
  const TextCodec codec = open_codec(source, options.model.text);
  const int64_t context = resolve_context(options.context, config);
  const ModelSpec model = open_model(source, config);
  const auto backend = open_device(options.model.device);
  const Generator generator = load_generator(*backend, model, source, codec, options, context, "--context");
  const SamplingSettings stated = stated_sampling(source);
  Engine& engine = *generator.engine;
  print_json({{"device", backend->info().id}, {"context", engine.limits().context}});

  for (std::string line; std::getline(std::cin, line);) {
    if (line == "sync") print_json({{"sync", true}});
    if (!line.starts_with('{')) continue;
    try {
      answer_caller(line, engine, codec, options.model.model, stated, parse);
    } catch (const Error& error) {
      if (!engine.idle()) throw;  // the device has failed in the middle of an answer
      print_json(error_json(error));
    }
  }
  return 0;
}

}  // namespace temper::cli
