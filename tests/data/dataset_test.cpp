#include "data/dataset.h"

#include <algorithm>

#include "base/error.h"
#include "data/json_lines.h"
#include "support/support.h"

namespace temper {
namespace {

using namespace std::string_literals;

constexpr const char* kText = R"({"text": "the answer"})";
constexpr const char* kChat =
    R"({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]})";

std::string lines(const std::vector<std::string>& rows) {
  std::string text;
  for (const std::string& row : rows) text += row + "\n";
  return text;
}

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

  TemporaryFolder folder_;
  TextCodec codec_{fixture("tokenizers/llama2")};
};

TEST_F(LoadDataset, ReadsBothKindsOfRow) {
  std::string warnings;
  const Dataset dataset = load_with_warnings(lines({kText, kChat}), {}, warnings);
  ASSERT_EQ(dataset.examples.size(), 2U);
  EXPECT_EQ(codec_.decode(dataset.examples[0].ids), "<bos> the answer<eos>");
  EXPECT_THAT(dataset.examples[0].trained, ElementsAre(false, true, true, true));
  const Example& chat = dataset.examples[1];
  EXPECT_EQ(std::count(chat.trained.begin(), chat.trained.end(), true), 2);
  EXPECT_FALSE(chat.trained.back());  // the newline after the closing token is kept
  EXPECT_EQ(chat.line, 2);
  EXPECT_EQ(dataset.rows_read, 2);
  EXPECT_EQ(warnings, "");
}

TEST_F(LoadDataset, ByteOrderMarkCrlfAndBlankLinesChangeOnlyLineNumbers) {
  const Dataset clean = load(lines({kText, kChat}));
  const Dataset saved = load("\xEF\xBB\xBF\r\n"s + kText + "\r\n \r\n" + kChat);
  ASSERT_EQ(saved.examples.size(), 2U);
  for (int i = 0; i < 2; ++i) {
    EXPECT_EQ(saved.examples[i].ids, clean.examples[i].ids);
    EXPECT_EQ(saved.examples[i].trained, clean.examples[i].trained);
    EXPECT_EQ(saved.examples[i].line, 2 * i + 2);
  }
}

TEST_F(LoadDataset, ALoneCarriageReturnEndsALine) {
  const Dataset dataset = load(kText + "\r\r"s + kText + "\r" + kText + "\n" + kText + "\r");
  std::vector<int64_t> numbers;
  numbers.reserve(dataset.examples.size());
  for (const Example& example : dataset.examples) numbers.push_back(example.line);
  EXPECT_THAT(numbers, ElementsAre(1, 3, 4, 5));
}

TEST_F(LoadDataset, RowsMaySpanReadBuffers) {
  const Dataset dataset = load(lines(std::vector<std::string>(7000, kText)));
  ASSERT_EQ(dataset.examples.size(), 7000U);
  for (const Example& example : dataset.examples) ASSERT_EQ(example.ids, dataset.examples[0].ids);
}

TEST_F(LoadDataset, CutAndDroppedRowsAreCountedAndNamed) {
  const std::string only_user = R"({"messages": [{"role": "user", "content": "a"}]})";
  std::string warnings;
  const Dataset dataset =
      load_with_warnings(lines({kText, R"({"text": "the answer is the answer"})", kChat, only_user}),
                         {.max_length = 4}, warnings);
  ASSERT_EQ(dataset.examples.size(), 2U);
  EXPECT_EQ(codec_.decode(dataset.examples[1].ids), "<bos> the answer is");
  EXPECT_EQ(dataset.examples[1].trained.size(), 4U);
  EXPECT_EQ(dataset.rows_read, 4);
  EXPECT_EQ(dataset.rows_cut, 3);
  EXPECT_EQ(dataset.rows_without_targets, 2);
  EXPECT_THAT(warnings, AllOf(HasSubstr("3 of 4 rows cut to 4 tokens (lines 2, 3, 4)"),
                              HasSubstr("no targets (lines 3, 4)")));
}

TEST_F(LoadDataset, NoTargetsAtAllIsAnError) {
  EXPECT_THAT(error(kChat, {.max_length = 4}),
              AllOf(HasSubstr("nothing to train on"), HasSubstr("--max-length")));
  EXPECT_THAT(error("\n\n"), HasSubstr("rows.jsonl: the file has no rows"));
}

TEST_F(LoadDataset, UnusedKeysGetOneWarning) {
  std::string warnings;
  load_with_warnings(
      lines({R"({"id": 1, "text": "a", "messages": null})", R"({"id": 2, "text": "a", "url": "b"})"}), {},
      warnings);
  EXPECT_THAT(warnings, HasSubstr("not used: \"id\", \"url\"\n"));
  EXPECT_EQ(std::count(warnings.begin(), warnings.end(), '\n'), 1);
}

TEST_F(LoadDataset, ABrokenRowIsNamedWithItsLine) {
  const auto second_message = [](const std::string& keys) {
    return R"({"messages": [{"role": "user", "content": "a"}, {)" + keys + "}]}";
  };
  const std::pair<std::string, std::string> cases[] = {
      {R"({"text": "a")", "not valid JSON"},
      {"{\"text\": \"caf\xE9\"}", "byte 0xE9"},
      {kText + "\0x"s, "byte 0x00"},
      {"7", "expected a JSON object, found number"},
      {R"({"text": 7})", "\"text\": expected a string, found number"},
      {R"({"question": "a"})", "found \"question\""},
      {R"({"text": "a", "messages": []})", "either"},
      {R"({"text": "a", "weight": 2})", "\"weight\" would change what is trained"},
      {R"({"messages": "a"})", "expected a list"},
      {R"({"messages": []})", "found 0"},
      {R"({"messages": [{"role": "system", "content": "a"}]})", "no system turns here"},
      {R"({"messages": [{"role": "assistant", "content": "a"}]})", "has no prompt"},
      {second_message(R"("role": "gpt", "content": "b")"), "found \"gpt\""},
      {second_message(R"("role": "assistant")"), "message 2: \"content\" is missing"},
      {second_message(R"("role": "assistant", "content": "b", "weight": 0.5)"), "expected 0 or 1"},
      {second_message(R"("role": "assistant", "content": "b", "train": false)"),
       "\"train\" is not supported"},
      {second_message(R"("role": "assistant", "content": [{"type": "image"}])"),
       "\"image\" is not supported"},
      {second_message(R"("role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}])"),
       "arguments of \"f\""},
      {"{\"text\": \"" + std::string(kMaxRowBytes, 'a'), "longer than the limit"}};
  for (const auto& [row, reason] : cases)
    EXPECT_THAT(error(lines({kText, "", row})), AllOf(HasSubstr("rows.jsonl:3: "), HasSubstr(reason)));
}

TEST_F(LoadDataset, OtherFormatsAreNamed) {
  const std::pair<std::string, std::string> cases[] = {{"[\n{\"text\": \"a\"}\n]", "a JSON array"},
                                                       {"{\n  \"text\": \"a\"\n}", "several lines"},
                                                       {"question,answer\na,b\n", "CSV"},
                                                       {"\xFF\xFE{\0\"\0"s, "UTF-16"},
                                                       {"{\0\"\0"s, "UTF-16"},
                                                       {"PAR1\x15", "Parquet"},
                                                       {"\x1F\x8B\x08", "gzip"},
                                                       {"Once upon a time", "plain text"}};
  for (const auto& [bytes, name] : cases)
    EXPECT_THAT(error(bytes), AllOf(HasSubstr("rows.jsonl:1: expected JSON Lines"), HasSubstr(name)));
}

TEST_F(LoadDataset, AMissingFileOrAFolderIsNamed) {
  EXPECT_THAT(error_of([&] { load_dataset(folder_.path() / "none", codec_, {}); }),
              HasSubstr("none: cannot open"));
  EXPECT_THAT(error_of([&] { load_dataset(folder_.path(), codec_, {}); }), HasSubstr("directory"));
}

#if __has_include(<rapidcheck.h>)
TEST_F(LoadDataset, ADamagedRowLoadsOrIsNamedInOneLine) {
  EXPECT_TRUE(rc::check([&] {
    std::string row = kChat;
    const size_t at = *rc::gen::resize(100, rc::gen::inRange<size_t>(0, row.size()));
    row.replace(at, *rc::gen::inRange(0, 4), *rc::gen::resize(2, rc::gen::arbitrary<std::string>()));
    try {
      RC_ASSERT(load(lines({kText, row})).rows_read == 2);
    } catch (const Error& failure) {
      const std::string message = failure.what();
      RC_ASSERT(message.find("rows.jsonl:2: ") != std::string::npos);
      RC_ASSERT(message.find('\n') == std::string::npos);
    }
  }));
}
#endif

}  // namespace
}  // namespace temper
