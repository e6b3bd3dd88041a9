// generate and chat.

#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/json.h"
#include "base/log.h"
#include "cli/commands.h"
#include "infer/reply.h"
#include "train/run_folder.h"

namespace temper::cli {
namespace {

constexpr int64_t kDefaultNewTokens = 512;
constexpr int64_t kDefaultChatContext = 8192;

Json message(const char* role, const std::string& content) { return {{"role", role}, {"content", content}}; }

Json opening(const GenerateOptions& options) {
  return options.system ? Json::array({message("system", *options.system)}) : Json::array();
}

// Streams the reply to standard output, or prints it as one line of JSON. Ctrl-C cuts it short.
Reply answer(Session& session, const TextCodec& codec, const std::vector<int32_t>& prompt, Sampler& sampler,
             const GenerateOptions& options, bool json) {
  const InterruptWatch watch;
  const auto on_text = [&](const std::string& chunk) {
    if (!json) print(chunk);
    return !interrupted();
  };
  const int64_t limit = std::min<int64_t>(options.max_tokens.value_or(kDefaultNewTokens),
                                          session.context() - std::ssize(prompt));
  Reply reply = generate_reply(session, codec, prompt, sampler,
                               {limit, options.raw && !options.prompt.empty(), on_text});
  if (json) {
    const char* reason = reply.ending == Ending::kStopToken ? "stop"
                         : reply.ending == Ending::kLength  ? "length"
                                                            : "interrupt";
    print_json({{"text", reply.text},
                {"ids", reply.ids},
                {"finish_reason", reason},
                {"prompt_tokens", prompt.size()},
                {"seed", options.sampling.seed}});
  } else {
    print("\n");
  }
  if (reply.ending == Ending::kLength && limit != options.max_tokens) {
    warn("the answer was cut at {} tokens: {}", limit,
         limit == options.max_tokens.value_or(kDefaultNewTokens) ? "-n allows more" : "the context is full");
  }
  return reply;
}

// Forgets the oldest exchanges until the prompt leaves `room` tokens of the context for the answer, or is
// the last message alone.
std::vector<int32_t> fitting_prompt(Json& messages, size_t first_exchange, const TextCodec& codec,
                                    int64_t context, int64_t room) {
  std::vector<int32_t> prompt = codec.encode_chat_prompt(messages);
  int forgotten = 0;
  for (; std::ssize(prompt) + room > context && messages.size() > first_exchange + 1; ++forgotten) {
    messages.erase(messages.begin() + first_exchange, messages.begin() + first_exchange + 2);
    prompt = codec.encode_chat_prompt(messages);
  }
  if (std::ssize(prompt) >= context)
    fail("the message has {} tokens, but the context holds {}", prompt.size(), context);
  if (forgotten > 0)
    warn("the context is full, so the model forgets the oldest {} of the exchanges", forgotten);
  return prompt;
}

}  // namespace

int run_generate(const GenerateOptions& options, bool json) {
  const ModelSource source = find_model(options.model.model, options.model.adapter, ModelFiles::kAll);
  const DecoderConfig config = source.config();
  const TextCodec codec = open_codec(source);
  GenerateOptions resolved = options;
  if (!options.raw && !codec.has_chat_template()) {
    if (options.system) fail("{} has no chat template, so --system cannot be used", options.model.model);
    inform("{} has no chat template, so it continues the prompt as with --raw", options.model.model);
    resolved.raw = true;
  }
  Json messages = opening(options);
  messages.push_back(message("user", options.prompt));
  const auto prompt = naming("the prompt", [&] {
    return resolved.raw ? codec.encode_raw_prompt(options.prompt) : codec.encode_chat_prompt(messages);
  });
  if (std::ssize(prompt) >= config.context) {
    fail("the prompt has {} tokens, but the model's context holds {}", prompt.size(), config.context);
  }

  const Blueprint model = open_blueprint(source, config);
  const auto backend = open_device(options.model.device);
  Generator generator(
      *backend, model,
      std::min<int64_t>(config.context, std::ssize(prompt) + options.max_tokens.value_or(kDefaultNewTokens)),
      plan_options(options.model, source, model), "a prompt and an -n that add up to");
  Sampler sampler(options.sampling);
  return answer(generator.session, codec, prompt, sampler, resolved, json).ending == Ending::kCancelled
             ? kInterruptedStatus
             : 0;
}

int run_chat(const GenerateOptions& options, bool json) {
  const ModelSource source = find_model(options.model.model, options.model.adapter, ModelFiles::kAll);
  const DecoderConfig config = source.config();
  const TextCodec codec = open_codec(source);
  if (!codec.has_chat_template())
    fail("{} has no chat template: use `temper generate --raw`", options.model.model);
  if (options.context > config.context)
    warn("--context {} exceeds the model's own, of {} tokens", *options.context, config.context);
  const Blueprint model = open_blueprint(source, config);
  const auto backend = open_device(options.model.device);
  Generator generator(*backend, model,
                      options.context.value_or(std::min(config.context, kDefaultChatContext)),
                      plan_options(options.model, source, model), "--context");
  Session& session = generator.session;
  Sampler sampler(options.sampling);
  const int64_t room = std::min(options.max_tokens.value_or(kDefaultNewTokens), session.context() / 2);

  const bool terminal = isatty(STDIN_FILENO) != 0;
  if (terminal)
    inform("Type a message. /clear starts again, Ctrl-C stops an answer, and /exit or Ctrl-D leaves.");
  Json messages = opening(options);
  for (std::string line; (!terminal || std::cerr << "> ") && std::getline(std::cin, line);) {
    if (line.ends_with('\r')) line.pop_back();
    if (line == "/exit") break;
    if (line == "/clear") messages = opening(options);
    if (line.empty() || line == "/clear") continue;
    Json extended = messages;
    extended.push_back(message("user", line));
    std::vector<int32_t> prompt;
    try {
      prompt = fitting_prompt(extended, opening(options).size(), codec, session.context(), room);
    } catch (const Error& error) {
      if (!terminal) throw;
      warn("{}", error.what());  // one bad message does not end a conversation
      continue;
    }
    const Reply reply = answer(session, codec, prompt, sampler, options, json);
    if (reply.ending == Ending::kCancelled && !terminal) return kInterruptedStatus;
    messages = std::move(extended);
    messages.push_back(message("assistant", reply.text));
  }
  return 0;
}

}  // namespace temper::cli
