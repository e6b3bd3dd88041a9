#pragma once

#include <functional>
#include <random>
#include <string>
#include <vector>

#include "infer/text/generator.h"
#include "infer/text/sampling_settings.h"
#include "jobs/tune.h"

// What `generate`, `chat` and the Python package's models share.
namespace temper::cli {

constexpr int64_t kDefaultNewTokens = 512;
constexpr int64_t kDefaultThinkingTokens = 4096;

struct GenerateOptions {
  ModelOptions model;
  std::string prompt;
  bool raw = false;
  std::optional<int64_t> max_tokens;
  std::vector<std::string> stop;
  SamplingSettings settings;  // the flags
  // The seed, and once the model is found its own settings.
  SamplingOptions sampling{.seed = std::random_device()()};

  void declare(OptionTable& table) {
    const auto add = table.section({"Generation"});
    add("prompt", prompt, "The user's message, or with --raw the text to continue",
        {.letter = 'p', .required = true, .may_be_empty = true});
    add("raw", raw, "Continue the text, without the chat template",
        {.excludes = {"system", "thinking", "chat-template", "chat-template-kwargs"}});
    declare_answers(table);
  }

  // The options that `chat` takes too.
  void declare_answers(OptionTable& table) {
    const auto add = table.section({"Generation"});
    add("max-tokens", max_tokens, "The most tokens in an answer",
        {.letter = 'n',
         .range = {1, kMaxTokens},
         .usual =
             fmt::format("{}, or {} if the model may think", kDefaultNewTokens, kDefaultThinkingTokens)});
    add("stop", stop, "End the answer before this text");
    add("seed", sampling.seed, "For sampling", {.range = {0, kMaxSeed}, .usual = "a new one each time"});
    settings.declare(table);
    model.declare(table);
    model.plan.declare_precision(table);
  }
};

Json chat_message(const char* role, const std::string& content);

// Sets `options.raw` if the model has no chat template.
std::vector<int32_t> encode_prompt(GenerateOptions& options, const TextCodec& codec);

// -n, or its default.
int64_t most_new_tokens(const GenerateOptions& options, const TextCodec& codec);

void check_prompt_fits(const std::vector<int32_t>& prompt, int64_t context);

// Streams the reply to standard output and its reasoning to standard error, or prints both as one line of
// JSON. Ctrl-C cuts it short, as does a false from `on_text`. Each turn of a conversation draws other
// numbers.
GenerationEvent answer(Engine& engine, const TextCodec& codec, const std::vector<int32_t>& prompt,
                       const GenerateOptions& options, uint64_t turn, bool json,
                       const std::function<bool(const std::string&)>& on_text = nullptr);

}  // namespace temper::cli
