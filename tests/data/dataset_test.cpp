#include <algorithm>

#include "data/files/text_input.h"
#include "data/load_dataset.h"

namespace temper {
namespace {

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
  EXPECT_EQ(dataset.rows_cut, 2);
  EXPECT_EQ(dataset.rows_without_targets, 2);
  EXPECT_THAT(warnings, AllOf(HasSubstr("2 of 4 rows cut to 4 tokens (lines 2, 3)"),
                              HasSubstr("no targets (lines 3, 4)")));
}

TEST_F(LoadDataset, NoTargetsAtAllIsAnError) {
  EXPECT_THAT(error(kChat, {.max_length = 4}),
              AllOf(HasSubstr("nothing to train on"), HasSubstr("--max-length")));
  EXPECT_THAT(error("\n\n"), HasSubstr("rows.jsonl: the file has no rows"));
}

TEST_F(LoadDataset, EmptyAnswersGetAWarning) {
  std::string warnings;
  load_with_warnings(lines({kChat, R"({"prompt": "a", "completion": ""})"}), {}, warnings);
  EXPECT_THAT(warnings, HasSubstr("1 of 2 rows have no target but the closing token (line 2)"));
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
      {R"({"question": "a"})", "missing among \"question\""},
      {R"({"text": "a", "messages": [{"role": "user", "content": "b"}]})", "either"},
      {R"({"text": "a", "weight": 2})", "\"weight\" would change what is trained"},
      {R"({"messages": "a"})", "expected a list"},
      {R"({"messages": []})", "found 0"},
      {R"({"prompt": "a"})", "\"completion\" is missing"},
      {R"({"prompt": "a", "completion": "b", "rejected": "c"})", "\"rejected\" would change"},
      {R"({"instruction": "a", "output": "b", "history": ["c"]})", "expected pairs"},
      {R"({"conversations": [{"from": "poet", "value": "a"}]})", "found \"poet\""},
      {second_message(R"("role": "critic", "content": "b")"), "found \"critic\""},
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

TEST_F(LoadDataset, AChatThatTheTemplateRefusesIsNamedWithItsLine) {
  EXPECT_THAT(error(lines({kChat, R"({"messages": [{"role": "system", "content": "a"}]})"})),
              AllOf(HasSubstr("rows.jsonl:2: "), HasSubstr("no system turns here")));
  EXPECT_THAT(error(lines({kChat, R"({"conversations": [{"from": "gpt", "value": "a"}]})"})),
              AllOf(HasSubstr("rows.jsonl:2: "), HasSubstr("has no prompt")));
}

TEST_F(LoadDataset, DamageThatHidesTheNextRowCannotBeSkipped) {
  const std::tuple<const char*, std::string, const char*> files[] = {
      {"a.json", "[\n"s + kText, "a.json:2: not valid JSON: expected a comma"},
      {"a.json", "[\n"s + kText + ",\n{\"text\": \"a", "a.json:3: not valid JSON: the file ends"},
      {"a.json", "["s + kText + ",,]", "expected a row"},
      {"a.json", "["s + kText + "]\n7", "a.json:2: not valid JSON: expected nothing after"},
      {"a.csv", "text\na\n\"b\nc\n", "a.csv:3: a quoted value in this row is never closed"},
      {"a.csv", "id,text\n1,\"Hi,\" she said\n", "a.csv:2: a quoted value goes on"},
      {"a.csv", "text,Text\na,b\n", "a.csv:1: the header has two columns"}};
  for (const auto& file : files) {
    const auto read = [&] {
      load_named(std::get<0>(file), std::get<1>(file), {.read = {.skip_bad_rows = true}});
    };
    EXPECT_THAT(error_of(read), HasSubstr(std::get<2>(file)));
  }
}

TEST_F(LoadDataset, BrokenRowsAreSkippedOnlyWhenAsked) {
  const DatasetOptions skipping{.read = {.text_rows = "line", .skip_bad_rows = true}};
  const std::pair<const char*, std::string> files[] = {
      {"a.jsonl", lines({kText, kText, "{", R"({"text": 1})", kText})},
      {"a.json", lines({"["s + kText + ",", kText + ","s, "{\"text\": oops},", "7,", kText + "]"s})},
      {"a.csv", "id,text\n\n1,a,b\n2,\xE9\n3,c\n4,d\n5,e"},
      {"a.txt", "a\nb\n\xE9\n\xE9\nc"}};
  for (const auto& file : files) {
    EXPECT_THAT(error_of([&] { load_named(file.first, file.second); }), HasSubstr(file.first + ":3: "s));
    EXPECT_THAT(describe(load_named(file.first, file.second, skipping)),
                AllOf(HasSubstr("5 rows"), HasSubstr("2 skipped")));
  }
  EXPECT_THAT(error("{}", skipping), HasSubstr("every row is broken"));
}

TEST_F(LoadDataset, PlainTextHasARowForEachFileParagraphOrLine) {
  const auto rows = [&](const char* unit) {
    return marked(load_named("a.txt", "\n[a]\r\nb\r\n\r\nc\r\n \t\r\n", {.read = {.text_rows = unit}}));
  };
  const auto as_json = [&](const std::vector<std::string>& texts) {
    Json list;
    for (const std::string& text : texts) list.push_back({{"text", text}});
    return marked(load(list.dump()));
  };
  EXPECT_EQ(rows("file"), as_json({"[a]\nb\n\nc"}));
  EXPECT_EQ(rows("paragraph"), as_json({"[a]\nb", "c"}));
  EXPECT_EQ(rows("line"), as_json({"[a]", "b", "c"}));
  std::string warnings;
  load_with_warnings(kText, {.read = {.text_rows = "line"}}, warnings);
  EXPECT_THAT(warnings, HasSubstr("--text-rows does nothing"));
}

TEST_F(LoadDataset, LongPlainTextIsDividedWithEachTargetKeptOnce) {
  const std::string text = "the answer is the question, and the question is the answer";
  for (const char* style : {"tokenizers/llama2", "tokenizers/smollm2"}) {
    codec_ = TextCodec(fixture(style));
    const std::vector<int32_t> whole = codec_.encode_document(text).ids;
    const bool has_bos = codec_.encode_raw_prompt("a") != codec_.encode("a");
    for (const int64_t length : {2, 5}) {
      std::vector<int32_t> joined = {whole[0]};
      for (const Example& piece : load_named("a.txt", text, {.max_length = length}).examples) {
        EXPECT_LE(std::ssize(piece.ids), length);
        EXPECT_EQ(piece.ids[0], has_bos ? whole[0] : joined.back());
        joined.insert(joined.end(), piece.ids.begin() + 1, piece.ids.end());
      }
      EXPECT_EQ(joined, whole);
    }
  }
}

}  // namespace
}  // namespace temper
