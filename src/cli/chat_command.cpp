#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "base/error.h"
#include "base/error_json.h"
#include "base/interrupt.h"
#include "base/json.h"
#include "base/log.h"
#include "base/stopwatch.h"
#include "cli/answers.h"
#include "cli/command_line.h"
#include "cli/commands.h"

namespace temper::cli {
namespace {

// A line of a chat may have this many bytes for each token of the context, and 1 MiB in any case.
constexpr int64_t kLineBytesPerToken = 32;

constexpr int64_t kMaxRequestBytes = 16 * kMiB;
// A report waits for Python's interpreter lock, so where nobody reads the text they are only for Ctrl-C.
constexpr double kUnreadReportSeconds = 0.1;

struct ChatOptions : GenerateOptions {
  std::optional<int64_t> context;

  void declare(OptionTable& table) {
    declare_answers(table);
    table.section({"Generation"})("context", context,
                                  "Tokens to remember; older exchanges are forgotten, with a warning",
                                  {.range = {2, kMaxTokens}, .usual = "the model's context, up to 8192"});
  }
};

// A model that is loaded for any number of answers.
struct ChatModel {
  ChatModel(const ChatOptions& options, bool needs_template)
      : source(find_model(options.model.model, options.model.adapter, ModelFiles::kAll)),
        stated(stated_sampling(source)),
        config(source.config()),
        codec(open_codec(source, options.model.text)) {
    if (needs_template && !codec.has_chat_template())
      fail("{} has no chat template: use `temper generate --raw`", options.model.model);
    context = resolve_context(options.context, config);
    spec = open_model(source, config);
    backend = open_device(options.model.device);
    generator.emplace(*backend, spec, &codec,
                      GeneratorOptions{.context = context,
                                       .plan = plan_options(options.model, source, spec),
                                       .context_option = "--context"});
  }

  ModelSource source;
  SamplingSettings stated;
  DecoderConfig config;
  TextCodec codec;
  int64_t context = 0;
  ModelSpec spec;
  std::unique_ptr<Backend> backend;
  std::optional<Generator> generator;
};

// False at the end of standard input.
bool read_line(std::string& line, int64_t max_bytes) {
  line.clear();
  int c = 0;
  while ((c = std::getchar()) != EOF && c != '\n') {
    if (std::ssize(line) == max_bytes) fail("a line of standard input is over {}", format_bytes(max_bytes));
    line += static_cast<char>(c);
  }
  if (line.ends_with('\r')) line.pop_back();
  return c != EOF || !line.empty();
}

// Forgets the oldest exchanges until the prompt leaves `room` tokens of the context for the answer, or is
// the last message alone.
std::vector<int32_t> fitting_prompt(Json& messages, const TextCodec& codec, int64_t context, int64_t room) {
  std::vector<int32_t> prompt = codec.encode_chat_prompt(messages);
  int forgotten = 0;
  for (; std::ssize(prompt) + room > context && messages.size() > 1; ++forgotten) {
    messages.erase(messages.begin(), messages.begin() + 2);
    prompt = codec.encode_chat_prompt(messages);
  }
  if (std::ssize(prompt) >= context)
    fail("the message has {} tokens, but the context holds {}", prompt.size(), context);
  if (forgotten > 0)
    warn("the context is full, so the model forgets the oldest {} of the exchanges", forgotten);
  return prompt;
}

int run_chat(const ChatOptions& given, bool json) {
  const ChatModel loaded(given, true);
  GenerateOptions options = given;
  options.sampling = loaded.stated.over(given.sampling);
  const int64_t context = loaded.context;
  const int64_t room = std::min(most_new_tokens(options, loaded.codec), context / 2);

  const bool terminal = isatty(STDIN_FILENO) != 0;
  if (terminal)
    inform("Type a message. /clear starts again, Ctrl-C stops an answer, and /exit or Ctrl-D leaves.");
  Json messages = Json::array();
  uint64_t turn = 0;
  const int64_t longest_line = std::max(kMiB, kLineBytesPerToken * context);
  for (std::string line; (!terminal || std::cerr << "> ") && read_line(line, longest_line);) {
    if (line == "/exit") break;
    if (line == "/clear") messages = Json::array();
    if (line.empty() || line == "/clear") continue;
    Json extended = messages;
    extended.push_back(chat_message("user", line));
    std::vector<int32_t> prompt;
    try {
      prompt = fitting_prompt(extended, loaded.codec, context, room);
    } catch (const Error& error) {
      if (!terminal) throw;
      warn("{}", error.what());  // one bad message does not end a conversation
      continue;
    }
    const GenerationEvent reply =
        answer(*loaded.generator->engine, loaded.codec, prompt, options, turn++, json);
    if (reply.ending == Ending::kCancelled && !terminal) return kInterruptedStatus;
    messages = std::move(extended);
    messages.push_back(chat_message("assistant", reply.text));
    if (!reply.reasoning.empty()) messages.back()["reasoning_content"] = reply.reasoning;
  }
  return 0;
}

void answer_caller(const std::string& line, const ChatModel& loaded, const std::string& model) {
  if (std::ssize(line) > kMaxRequestBytes) fail("the prompt is over {}", format_bytes(kMaxRequestBytes));
  const Json request = parse_json(line, "the prompt");
  GenerateOptions options;
  OptionTable table(options);
  auto arguments = request.at("flags").get<std::vector<std::string>>();
  arguments.insert(arguments.begin(), {"MODEL", "--prompt="});
  parse_arguments(table, arguments);
  options.model.model = model;
  options.sampling = loaded.stated.over(options.sampling);
  if (const TextOptions& text = options.model.text; !text.inherit_system || text.thinking ||
                                                    text.chat_template || !text.special_tokens.empty() ||
                                                    !text.chat_template_kwargs.empty())
    throw UsageError(
        "--no-system, --thinking, --chat-template, --chat-template-kwargs and --special-tokens are for "
        "loading a model");
  const Json& given = request.at("prompt");
  if (given.is_string()) {
    options.prompt = given.get<std::string>();
  } else if (options.raw || options.model.text.system) {
    throw UsageError("--raw and --system go with a text, not with a list of messages");
  }
  const std::vector<int32_t> prompt =
      given.is_string() ? encode_prompt(options, loaded.codec)
                        : naming("the prompt", [&] { return loaded.codec.encode_chat_prompt(given); });
  Engine& engine = *loaded.generator->engine;
  check_prompt_fits(prompt, engine.limits().context);

  const bool stream = request.at("stream").get<bool>();
  Stopwatch since_report;
  answer(engine, loaded.codec, prompt, options, 0, true, [&](const std::string& text) {
    if ((!stream || text.empty()) && since_report.seconds() < kUnreadReportSeconds) return true;
    since_report = {};
    return report_to_caller(text);
  });
}

// Each line {"prompt", "flags", "stream"} of standard input is answered with reports of text, and at last
// with generate's JSON or with {"error": ...}. The line "sync" is answered with {"sync": true}, by which the
// caller finds its place after it has abandoned a request.
int run_piped_chat(const ChatOptions& options) {
  const ChatModel loaded(options, false);
  const Engine& engine = *loaded.generator->engine;
  print_json({{"device", loaded.backend->info().id}, {"context", engine.limits().context}});
  for (std::string line; std::getline(std::cin, line);) {
    if (line == "sync") print_json({{"sync", true}});
    if (!line.starts_with('{')) continue;
    try {
      answer_caller(line, loaded, options.model.model);
    } catch (const Error& error) {
      if (!engine.idle()) throw;  // the device has failed in the middle of an answer
      print_json(error_json(error));
    }
  }
  return 0;
}

}  // namespace

Command chat_command() { return {"chat", "Talk to a model, a line at a time", run_chat, run_piped_chat}; }

}  // namespace temper::cli
