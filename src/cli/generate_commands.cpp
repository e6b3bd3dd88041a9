// generate and chat.

#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/json.h"
#include "base/log.h"
#include "cli/answers.h"
#include "infer/text/reply.h"
#include "jobs/tune.h"

namespace temper::cli {
namespace {

constexpr int64_t kDefaultNewTokens = 512;
// A line of a chat may have this many bytes for each token of the context, and 1 MiB in any case.
constexpr int64_t kLineBytesPerToken = 32;

Json message(const char* role, const std::string& content) { return {{"role", role}, {"content", content}}; }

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

}  // namespace

Generator load_generator(Backend& backend, const ModelSpec& model, const ModelSource& source,
                         const TextCodec& codec, const GenerateOptions& options, int64_t context,
                         const char* context_option) {
  return {backend,
          model,
          &codec,
          {.context = context,
           .plan = plan_options(options.model, source, model),
           .context_option = context_option}};
}

std::vector<int32_t> encode_prompt(GenerateOptions& options, const TextCodec& codec) {
  if (!options.raw && !codec.has_chat_template()) {
    if (options.model.text.system)
      fail("{} has no chat template, so --system cannot be used", options.model.model);
    inform("{} has no chat template, so it continues the prompt as with --raw", options.model.model);
    options.raw = true;
  }
  Json messages = Json::array();
  if (const auto& system = options.model.text.system) messages.push_back(message("system", *system));
  messages.push_back(message("user", options.prompt));
  return naming("the prompt", [&] {
    return options.raw ? codec.encode_raw_prompt(options.prompt) : codec.encode_chat_prompt(messages);
  });
}

void check_prompt_fits(const std::vector<int32_t>& prompt, int64_t context) {
  if (std::ssize(prompt) >= context)
    fail("the prompt has {} tokens, but the model's context holds {}", prompt.size(), context);
}

GenerationEvent answer(Engine& engine, const std::vector<int32_t>& prompt, const GenerateOptions& options,
                       uint64_t turn, bool json, const std::function<bool(const std::string&)>& on_text) {
  const InterruptWatch watch;
  const int64_t limit = std::min<int64_t>(options.max_tokens.value_or(kDefaultNewTokens),
                                          engine.limits().context - std::ssize(prompt));
  GenerationRequest request{.prompt = prompt,
                            .max_tokens = limit,
                            .sampling = options.settings.over(options.sampling),
                            .stop = options.stop,
                            .continues_text = options.raw && !options.prompt.empty()};
  if (engine.limits().adapters > 0) request.adapter = 0;
  request.sampling.seed += turn;
  GenerationEvent reply = generate_reply(engine, std::move(request), [&](const std::string& chunk) {
    if (!json) print(chunk);
    return (!on_text || on_text(chunk)) && !interrupted();
  });
  if (json) {
    const char* reason = reply.ending == Ending::kLength      ? "length"
                         : reply.ending == Ending::kCancelled ? "interrupt"
                                                              : "stop";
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

int run_generate(const GenerateOptions& options, bool json) {
  const ModelSource source = find_model(options.model.model, options.model.adapter, ModelFiles::kAll);
  const DecoderConfig config = source.config();
  const TextCodec codec = open_codec(source, options.model.text);
  GenerateOptions resolved = options;
  resolved.sampling = stated_sampling(source).over(options.sampling);
  const std::vector<int32_t> prompt = encode_prompt(resolved, codec);
  check_prompt_fits(prompt, config.context);

  const ModelSpec model = open_model(source, config);
  const auto backend = open_device(options.model.device);
  const int64_t context =
      std::min<int64_t>(config.context, std::ssize(prompt) + options.max_tokens.value_or(kDefaultNewTokens));
  const Generator generator =
      load_generator(*backend, model, source, codec, options, context, "a prompt and an -n that add up to");
  return answer(*generator.engine, prompt, resolved, 0, json).ending == Ending::kCancelled
             ? kInterruptedStatus
             : 0;
}

int run_chat(const GenerateOptions& given, bool json) {
  const ModelSource source = find_model(given.model.model, given.model.adapter, ModelFiles::kAll);
  GenerateOptions options = given;
  options.sampling = stated_sampling(source).over(given.sampling);
  const DecoderConfig config = source.config();
  const TextCodec codec = open_codec(source, options.model.text);
  if (!codec.has_chat_template())
    fail("{} has no chat template: use `temper generate --raw`", options.model.model);
  const int64_t context = resolve_context(options.context, config);
  const ModelSpec model = open_model(source, config);
  const auto backend = open_device(options.model.device);
  const Generator generator = load_generator(*backend, model, source, codec, options, context, "--context");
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
    extended.push_back(message("user", line));
    std::vector<int32_t> prompt;
    try {
      prompt = fitting_prompt(extended, codec, context, room);
    } catch (const Error& error) {
      if (!terminal) throw;
      warn("{}", error.what());  // one bad message does not end a conversation
      continue;
    }
    const GenerationEvent reply = answer(*generator.engine, prompt, options, turn++, json);
    if (reply.ending == Ending::kCancelled && !terminal) return kInterruptedStatus;
    messages = std::move(extended);
    messages.push_back(message("assistant", reply.text));
  }
  return 0;
}

}  // namespace temper::cli
