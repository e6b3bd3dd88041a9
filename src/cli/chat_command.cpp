#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/json.h"
#include "base/log.h"
#include "cli/answers.h"
#include "cli/commands.h"
#include "cli/piped.h"

namespace temper::cli {
namespace {

// A line of a chat may have this many bytes for each token of the context, and 1 MiB in any case.
constexpr int64_t kLineBytesPerToken = 32;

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
  const int64_t room = std::min(options.max_tokens.value_or(kDefaultNewTokens), context / 2);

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
    const GenerationEvent reply = answer(*loaded.generator->engine, prompt, options, turn++, json);
    if (reply.ending == Ending::kCancelled && !terminal) return kInterruptedStatus;
    messages = std::move(extended);
    messages.push_back(chat_message("assistant", reply.text));
  }
  return 0;
}

int run_piped_chat(const ChatOptions& options) {
  const ChatModel loaded(options, false);
  Engine& engine = *loaded.generator->engine;
  print_json({{"device", loaded.backend->info().id}, {"context", engine.limits().context}});
  answer_requests(engine, loaded.codec, options.model.model, loaded.stated);
  return 0;
}

}  // namespace

Command chat_command() { return {"chat", "Talk to a model, a line at a time", run_chat, run_piped_chat}; }

}  // namespace temper::cli
