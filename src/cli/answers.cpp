#include "cli/answers.h"

#include <algorithm>
#include <iostream>
#include <utility>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/json.h"
#include "base/log.h"
#include "cli/commands.h"
#include "infer/text/engine.h"
#include "text/chat/answer_syntax.h"

namespace temper::cli {
Json chat_message(const char* role, const std::string& content) {
  return {{"role", role}, {"content", content}};
}

std::vector<int32_t> encode_prompt(GenerateOptions& options, const TextCodec& codec) {
  if (!options.raw && !codec.has_chat_template()) {
    if (options.model.text.system)
      fail("{} has no chat template, so --system cannot be used", options.model.model);
    inform("{} has no chat template, so it continues the prompt as with --raw", options.model.model);
    options.raw = true;
  }
  Json messages = Json::array();
  if (const auto& system = options.model.text.system) messages.push_back(chat_message("system", *system));
  messages.push_back(chat_message("user", options.prompt));
  return naming("the prompt", [&] {
    return options.raw ? codec.encode_raw_prompt(options.prompt) : codec.encode_chat_prompt(messages);
  });
}

int64_t most_new_tokens(const GenerateOptions& options, const TextCodec& codec) {
  if (options.max_tokens || options.raw) return options.max_tokens.value_or(kDefaultNewTokens);
  const AnswerSyntax& syntax = codec.answer_syntax();
  const bool may_think = codec.thinking().value_or(syntax.has_own_tags || syntax.channels);
  return may_think ? kDefaultThinkingTokens : kDefaultNewTokens;
}

void check_prompt_fits(const std::vector<int32_t>& prompt, int64_t context) {
  if (std::ssize(prompt) >= context)
    fail(ErrorCode::kTooLong, "the prompt has {} tokens, but the model's context holds {}", prompt.size(),
         context);
}

GenerationEvent answer(Engine& engine, const TextCodec& codec, const std::vector<int32_t>& prompt,
                       const GenerateOptions& options, uint64_t turn, bool json,
                       const std::function<bool(const std::string&)>& on_text) {
  const InterruptWatch watch;
  const int64_t wanted = most_new_tokens(options, codec);
  const int64_t limit = std::min<int64_t>(wanted, engine.limits().context - std::ssize(prompt));
  GenerationRequest request{.prompt = prompt,
                            .max_tokens = limit,
                            .sampling = options.settings.over(options.sampling),
                            .stop = options.stop,
                            .continues_text = options.raw && !options.prompt.empty(),
                            .is_chat = !options.raw};
  if (engine.limits().adapters > 0) request.adapter = 0;
  request.sampling.seed += turn;
  bool shows_reasoning = false;
  const auto end_reasoning = [&] {
    if (std::exchange(shows_reasoning, false)) std::cerr << "\n\n";
  };
  GenerationEvent reply = generate_reply(engine, std::move(request), [&](const GenerationEvent& said) {
    if (!json) {
      std::cerr << said.reasoning;
      shows_reasoning |= !said.reasoning.empty();
      if (!said.text.empty()) end_reasoning();
      print(said.text);
    }
    return (!on_text || on_text(said.text)) && !interrupted();
  });
  end_reasoning();
  if (json) {
    const char* reason = reply.ending == Ending::kLength      ? "length"
                         : reply.ending == Ending::kCancelled ? "interrupt"
                                                              : "stop";
    print_json({{"text", reply.text},
                {"reasoning", reply.reasoning},
                {"ids", reply.ids},
                {"finish_reason", reason},
                {"prompt_tokens", prompt.size()},
                {"seed", options.sampling.seed}});
  } else {
    print("\n");
  }
  if (reply.ending == Ending::kLength && limit != options.max_tokens) {
    warn("the answer was cut at {} tokens: {}", limit,
         limit == wanted ? "-n allows more" : "the context is full");
  }
  return reply;
}

}  // namespace temper::cli
