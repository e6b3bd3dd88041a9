#include "cli/piped.h"

#include <iostream>

#include "base/error_json.h"
#include "base/json.h"
#include "base/log.h"
#include "base/stopwatch.h"
#include "cli/command_line.h"
#include "cli/commands.h"

namespace temper::cli {
namespace {

constexpr int64_t kMaxRequestBytes = 16 * kMiB;
// A report waits for Python's interpreter lock, so where nobody reads the text they are only for Ctrl-C.
constexpr double kUnreadReportSeconds = 0.1;

void answer_caller(const std::string& line, Engine& engine, const TextCodec& codec, const std::string& model,
                   const SamplingSettings& stated) {
  if (std::ssize(line) > kMaxRequestBytes) fail("the prompt is over {}", format_bytes(kMaxRequestBytes));
  const Json request = parse_json(line, "the prompt");
  GenerateOptions options;
  OptionTable table(options);
  auto arguments = request.at("flags").get<std::vector<std::string>>();
  arguments.insert(arguments.begin(), {"MODEL", "--prompt="});
  parse_arguments(table, arguments);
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

bool report_to_caller(const Json& value) {
  try {
    print_json({{"report", value}});
  } catch (const Error&) {
    return false;  // the caller is gone
  }
  std::string line;
  return std::getline(std::cin, line) && line == "go";
}

void answer_requests(Engine& engine, const TextCodec& codec, const std::string& model,
                     const SamplingSettings& stated) {
  for (std::string line; std::getline(std::cin, line);) {
    if (line == "sync") print_json({{"sync", true}});
    if (!line.starts_with('{')) continue;
    try {
      answer_caller(line, engine, codec, model, stated);
    } catch (const Error& error) {
      if (!engine.idle()) throw;  // the device has failed in the middle of an answer
      print_json(error_json(error));
    }
  }
}

}  // namespace temper::cli
