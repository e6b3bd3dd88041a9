#pragma once

#include <map>

#include "base/json.h"
#include "support/support.h"
#include "text/chat/codec.h"
#include "text/tokenizer/tokenizer.h"

namespace temper {

using Ids = std::vector<int32_t>;
using Files = std::map<std::string, std::string>;

// The fixture folders, by the style of their chat templates.
constexpr const char* kQwen = "smollm2";
constexpr const char* kLlama3 = "llama3";
constexpr const char* kGemma = "llama2";
constexpr const char* kMistral = "metaspace";
constexpr const char* kStyles[] = {kQwen, kLlama3, kGemma, kMistral};

inline TextCodec codec_of(const char* style, const Files& files = {}, const TextOptions& options = {}) {
  const TemporaryFolder folder;
  for (const char* name : {"tokenizer.json", "tokenizer_config.json"})
    folder.write(name, read_file(fixture("tokenizers") / style / name, kMiB));
  for (const auto& [name, bytes] : files) folder.write(name, bytes);
  return TextCodec(folder.path(), options);
}

inline TextCodec with_template(const char* style, const std::string& source,
                               const TextOptions& options = {}) {
  return codec_of(style, {{"chat_template.jinja", source}}, options);
}

// The user's and the assistant's messages in turn.
inline Json chat(const std::vector<std::string>& texts) {
  Json messages = Json::array();
  for (const std::string& text : texts)
    messages.push_back({{"role", messages.size() % 2 == 0 ? "user" : "assistant"}, {"content", text}});
  return messages;
}

inline Example only_example(const TextCodec& codec, const Json& messages, const Json& tools) {
  std::vector<Example> examples = codec.encode_conversation(messages, tools);
  EXPECT_EQ(examples.size(), 1U);
  return std::move(examples.at(0));
}

inline int32_t id_of(const TextCodec& codec, const std::string& token) {
  return codec.tokenizer().find(token).value();
}
inline int64_t count(const Ids& ids, int32_t id) { return std::count(ids.begin(), ids.end(), id); }

// The text of each run of targets.
inline std::vector<std::string> targets(const TextCodec& codec, const Example& example) {
  std::vector<std::string> runs;
  const std::span<const int32_t> ids = example.ids;
  for (size_t begin = 0, end = 0; begin < ids.size(); begin = end) {
    while (end < ids.size() && example.trained[end] == example.trained[begin]) ++end;
    if (example.trained[begin])
      runs.push_back(codec.decode(ids.first(end)).substr(codec.decode(ids.first(begin)).size()));
  }
  return runs;
}

inline std::vector<std::string> targets(const TextCodec& codec, const Json& messages,
                                        const Json& tools = nullptr) {
  return targets(codec, only_example(codec, messages, tools));
}

inline std::string chat_error(const TextCodec& codec, const Json& messages, const Json& tools = nullptr) {
  return error_of([&] { codec.encode_conversation(messages, tools); });
}

// Each example's targets, having checked that they follow the ids that generation gives them.
inline std::vector<std::string> answers_after_their_prompts(const TextCodec& codec, const Json& messages) {
  std::vector<std::string> answers;
  for (const Example& example : codec.encode_conversation(messages, nullptr)) {
    for (size_t i = 1; i < example.ids.size(); ++i) {
      if (!example.trained[i] || example.trained[i - 1]) continue;
      const Json history = Json::array_t(messages.begin(), messages.begin() + 2 * std::ssize(answers) + 1);
      EXPECT_EQ(Ids(example.ids.begin(), example.ids.begin() + i), codec.encode_chat_prompt(history));
      answers.emplace_back();
    }
    const std::vector<std::string> runs = targets(codec, example);
    std::copy_backward(runs.begin(), runs.end(), answers.end());
  }
  return answers;
}

}  // namespace temper
