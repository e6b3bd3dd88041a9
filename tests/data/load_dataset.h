#pragma once

#include <string>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "data/text/dataset.h"
#include "support/support.h"

namespace temper {

using std::string_literals::operator""s;

constexpr const char* kText = R"({"text": "the answer"})";
constexpr const char* kChat =
    R"({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]})";

inline std::string lines(const std::vector<std::string>& rows) {
  std::string text;
  for (const std::string& row : rows) text += row + "\n";
  return text;
}

using Pairs = std::vector<std::pair<std::string, std::string>>;

class LoadDataset : public ::testing::Test {
 protected:
  Dataset load(std::string_view bytes, const DatasetOptions& options = {}) {
    return load_dataset(folder_.write("rows.jsonl", bytes), codec_, options);
  }

  Dataset load_with_warnings(std::string_view bytes, const DatasetOptions& options, std::string& warnings) {
    ::testing::internal::CaptureStderr();
    Dataset dataset = load(bytes, options);
    warnings = ::testing::internal::GetCapturedStderr();
    return dataset;
  }

  std::string error(std::string_view bytes, const DatasetOptions& options = {}) {
    return error_of([&] { load(bytes, options); });
  }

  Dataset load_named(std::string_view name, std::string_view bytes, const DatasetOptions& options = {}) {
    return load_dataset(folder_.write(name, bytes), codec_, options);
  }

  // Each example's text, with <<these>> around its targets.
  std::vector<std::string> marked(const Dataset& dataset) const {
    std::vector<std::string> texts;
    for (const Example& example : dataset.examples) {
      std::string& text = texts.emplace_back();
      const std::span<const int32_t> ids = example.ids;
      for (size_t start = 0, end = 1; end <= ids.size(); ++end) {
        if (end < ids.size() && example.trained[end] == example.trained[start]) continue;
        text += codec_.decode(ids.first(end)).substr(codec_.decode(ids.first(start)).size());
        if (end < ids.size()) text += example.trained[end] ? "<<" : ">>";
        start = end;
      }
    }
    return texts;
  }

  // Of a file that must hold these pairs of a prompt and its completion.
  void expect_pairs(std::string_view name, std::string_view bytes, const Pairs& pairs,
                    const ReadOptions& read = {}) {
    SCOPED_TRACE(bytes.substr(0, 200));
    std::vector<std::string> expected;
    for (const auto& [prompt, completion] : pairs) {
      const Json messages = {{{"role", "user"}, {"content", prompt}},
                             {{"role", "assistant"}, {"content", completion}}};
      expected.push_back(marked({.examples = codec_.encode_conversation(messages, nullptr)}).at(0));
    }
    EXPECT_NO_THROW(EXPECT_EQ(marked(load_named(name, bytes, {.read = read})), expected));
  }

  std::string refusal(std::string_view name, std::string_view bytes, const ReadOptions& read = {}) {
    return error_of([&] { load_named(name, bytes, {.read = read}); });
  }

  TemporaryFolder folder_;
  TextCodec codec_{fixture("tokenizers/llama2")};
};

// With a template that takes system messages and tools.
class DatasetShapes : public LoadDataset {
 protected:
  void SetUp() override { codec_ = TextCodec(fixture("tokenizers/smollm2")); }
};

inline std::vector<int64_t> lines_of(const Dataset& dataset) {
  std::vector<int64_t> numbers;
  numbers.reserve(dataset.examples.size());
  for (const Example& example : dataset.examples) numbers.push_back(example.line);
  return numbers;
}

}  // namespace temper
