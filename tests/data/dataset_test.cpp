#include "data/dataset.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "data/text_input.h"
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

  Dataset load_named(std::string_view name, std::string_view bytes, const DatasetOptions& options = {}) {
    return load_dataset(folder_.write(name, bytes), codec_, options);
  }

  // Each example's text, with <<these>> around its targets.
  std::vector<std::string> marked(const Dataset& dataset) const {
    std::vector<std::string> texts;
    for (const Example& example : dataset.examples) {
      std::string& text = texts.emplace_back();
      for (size_t i = 0; i < example.ids.size(); ++i) {
        if (i > 0 && example.trained[i] != example.trained[i - 1]) text += example.trained[i] ? "<<" : ">>";
        const std::span<const int32_t> ids = example.ids;
        text += codec_.decode(ids.first(i + 1)).substr(codec_.decode(ids.first(i)).size());
      }
    }
    return texts;
  }

  TemporaryFolder folder_;
  TextCodec codec_{fixture("tokenizers/llama2")};
};

// With a template that takes system messages and tools.
class DatasetShapes : public LoadDataset {
 protected:
  void SetUp() override { codec_ = TextCodec(fixture("tokenizers/smollm2")); }
};

std::vector<int64_t> lines_of(const Dataset& dataset) {
  std::vector<int64_t> numbers;
  numbers.reserve(dataset.examples.size());
  for (const Example& example : dataset.examples) numbers.push_back(example.line);
  return numbers;
}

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
  EXPECT_THAT(lines_of(dataset), ElementsAre(1, 3, 4, 5));
}

TEST_F(LoadDataset, RowsMaySpanReadBuffers) {
  const Dataset dataset = load(lines(std::vector<std::string>(7000, kText)));
  ASSERT_EQ(dataset.examples.size(), 7000U);
  for (const Example& example : dataset.examples) ASSERT_EQ(example.ids, dataset.examples[0].ids);
}

TEST_F(LoadDataset, Pitfall7CutAndDroppedRowsAreCountedAndNamed) {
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

TEST_F(LoadDataset, Pitfall7NoTargetsAtAllIsAnError) {
  EXPECT_THAT(error(kChat, {.max_length = 4}),
              AllOf(HasSubstr("nothing to train on"), HasSubstr("--max-length")));
  EXPECT_THAT(error("\n\n"), HasSubstr("rows.jsonl: the file has no rows"));
}

TEST_F(LoadDataset, EmptyAnswersGetAWarning) {
  std::string warnings;
  load_with_warnings(lines({kChat, R"({"prompt": "a", "completion": ""})"}), {}, warnings);
  EXPECT_THAT(warnings, HasSubstr("1 of 2 rows have no target but the closing token (line 2)"));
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
      {R"({"text": "a", "messages": [1]})", "either"},
      {R"({"text": "a", "weight": 2})", "\"weight\" would change what is trained"},
      {R"({"messages": "a"})", "expected a list"},
      {R"({"messages": []})", "found 0"},
      {R"({"prompt": "a"})", "\"completion\" is missing"},
      {R"({"instruction": "a", "response": "b"})", "\"response\"; --columns output=KEY"},
      {R"({"prompt": "a", "completion": 0.5})", "expected a string, found number"},
      {R"({"prompt": "a", "completion": "b", "rejected": "c"})", "\"rejected\" would change"},
      {R"({"instruction": "a", "output": "b", "history": ["c"]})", "expected pairs"},
      {R"({"conversations": [{"from": "bard", "value": "a"}]})", "found \"bard\""},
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

TEST_F(LoadDataset, Pitfall15AChatThatTheTemplateRefusesIsNamedWithItsLine) {
  EXPECT_THAT(error(lines({kChat, R"({"messages": [{"role": "system", "content": "a"}]})"})),
              AllOf(HasSubstr("rows.jsonl:2: "), HasSubstr("no system turns here")));
  EXPECT_THAT(error(lines({kChat, R"({"conversations": [{"from": "gpt", "value": "a"}]})"})),
              AllOf(HasSubstr("rows.jsonl:2: "), HasSubstr("has no prompt")));
}

TEST_F(LoadDataset, OtherFormatsAreNamed) {
  const std::pair<std::string, std::string> cases[] = {{"question,answer\na,b\n", "ends in .csv"},
                                                       {"\xFF\xFE{\0\"\0"s, "UTF-16"},
                                                       {"{\0\"\0"s, "UTF-16"},
                                                       {"\x1F\x8B\x08", "gzip"}};
  for (const auto& [bytes, name] : cases)
    EXPECT_THAT(error_of([&] { load_named("rows", bytes); }), AllOf(HasSubstr("rows:1: "), HasSubstr(name)));
}

TEST_F(LoadDataset, AMissingFileOrAnEmptyFolderIsNamed) {
  EXPECT_THAT(error_of([&] { load_dataset(folder_.path() / "none", codec_, {}); }),
              HasSubstr("none: cannot open"));
  EXPECT_THAT(error_of([&] { load_dataset(folder_.path(), codec_, {}); }), HasSubstr("the folder has no"));
}

TEST_F(LoadDataset, JsonLinesAreReadUnderAnyName) {
  for (const char* name : {"a", "a.txt", "a.csv", "a.json", "a.parquet"})
    EXPECT_EQ(marked(load_named(name, lines({kText, kChat}))), marked(load(lines({kText, kChat})))) << name;
}

TEST_F(DatasetShapes, TheSameRowsInEachFormatGiveTheSameExamples) {
  const std::string first = R"({"prompt": " a, \"b\"\n]}\\", "completion": 7})";
  const std::string second = R"({"prompt": "5\" c", "completion": "d "})";
  const std::vector<std::string> expected = marked(load(lines({first, second})));
  ASSERT_THAT(expected, ElementsAre(HasSubstr("\n a, \"b\"\n]}\\<|im_end|>"), HasSubstr("<<d <|im_end|>>>")));
  const std::tuple<const char*, std::string, std::vector<int64_t>> files[] = {
      {"a.json", "[" + first + "," + second + "]", {1, 1}},
      {"b.json", "\r\n[\r\n" + first + ",\r\n\r\n" + second + "\r\n]\r\n", {3, 5}},
      {"c.json", "{\n" + first.substr(1) + "\n" + second, {1, 3}},
      {"a.csv", "prompt,completion\n\" a, \"\"b\"\"\n]}\\\",7\n5\" c,d ", {2, 4}},
      {"b.CSV",
       "\xEF\xBB\xBFsep=;\r\nPrompt; Completion;\r\n\" a, \"\"b\"\"\n]}\\\";7;\r\n;;\r\n5\" c;\"d \";\r\n",
       {3, 6}},
      {"a.tsv", "completion\tprompt\n7\t\" a, \"\"b\"\"\n]}\\\"\nd \t5\" c\n", {2, 4}}};
  for (const auto& [name, bytes, numbers] : files) {
    const Dataset dataset = load_named(name, bytes);
    EXPECT_EQ(marked(dataset), expected) << name;
    EXPECT_EQ(lines_of(dataset), numbers) << name;
  }
}

TEST_F(LoadDataset, DamageThatHidesTheNextRowCannotBeSkipped) {
  const std::tuple<const char*, std::string, const char*> files[] = {
      {"a.json", "[\n"s + kText, "a.json:2: not valid JSON: expected a comma"},
      {"a.json", "[\n"s + kText + ",\n{\"text\": \"a", "a.json:3: not valid JSON: the file ends"},
      {"a.json", "["s + kText + ",,]", "expected a row"},
      {"a.json", "["s + kText + "]\n[]", "a.json:2: not valid JSON: expected nothing after"},
      {"a.csv", "text\na\n\"b\nc\n", "a.csv:3: a quoted value in this row is never closed"},
      {"a.tsv", "text\n\"Hi\" she said\nb\"\n", "a.tsv:2: a quoted value goes on"},
      {"a.csv", "text,Text\na,b\n", "a.csv:1: the header has two columns"}};
  for (const auto& file : files) {
    const auto read = [&] {
      load_named(std::get<0>(file), std::get<1>(file), {.read = {.skip_bad_rows = true}});
    };
    EXPECT_THAT(error_of(read), HasSubstr(std::get<2>(file)));
  }
}

TEST_F(LoadDataset, ATitleAboveTheHeaderIsNamed) {
  for (const std::string title : {"\nMy rows\n", "\nMy rows,\n"}) {
    EXPECT_THAT(error_of([&] { load_named("a.csv", title + "prompt,completion\na,b\n"); }),
                AllOf(HasSubstr("a.csv:3: "), HasSubstr("line 2 is taken for the header")));
  }
}

TEST_F(LoadDataset, BrokenRowsAreSkippedOnlyWhenAsked) {
  const DatasetOptions skipping{.read = {.text_rows = "line", .skip_bad_rows = true}};
  const std::pair<const char*, std::string> files[] = {
      {"a.jsonl", lines({kText, kText, "{", R"({"text": 1})", kText})},
      {"a.json", lines({"["s + kText + ",", kText + ","s, "{\"text\": oops},", "7,", kText + "]"s})},
      {"a.csv", "text\n\na,b\n\xE9\nc\nd\ne"},
      {"a.txt", "a\nb\n\xE9\n\xE9\nc"}};
  for (const auto& file : files) {
    EXPECT_THAT(error_of([&] { load_named(file.first, file.second); }), HasSubstr(file.first + ":3: "s));
    EXPECT_THAT(describe(load_named(file.first, file.second, skipping)),
                AllOf(HasSubstr("5 rows"), HasSubstr("2 skipped")));
  }
  EXPECT_THAT(error("{}", skipping), HasSubstr("every row is broken"));
}

TEST_F(DatasetShapes, Pitfall16EveryShapeOfOneChatGivesTheSameTargets) {
  for (
      const char* row :
      {R"({"system": "s", "messages": [{"role": "user", "content": "a\n\nb"}, {"role": "assistant", "content": "c"}]})",
       R"({"conversations": [{"from": "system", "value": "s"}, {"from": "human", "value": "a\n\nb"}, {"from": "gpt", "value": "c"}]})",
       R"({"system": "s", "prompt": "a\n\nb", "completion": "c"})",
       R"({"system": "s", "prompt": [{"role": "user", "content": "a\n\nb"}], "completion": [{"role": "assistant", "content": "c"}]})",
       R"({"system": "s", "instruction": "a", "input": "b", "output": "c", "text": ""})"}) {
    EXPECT_THAT(marked(load(row)),
                ElementsAre("<|im_start|>system\ns<|im_end|>\n<|im_start|>user\na\n\nb<|im_end|>\n"
                            "<|im_start|>assistant\n<<c<|im_end|>>>\n"))
        << row;
  }
}

TEST_F(DatasetShapes, AlpacaHistoryIsTrainedButAPromptsMessagesAreNot) {
  EXPECT_THAT(marked(load(R"({"history": [["a", "b"]], "instruction": "c", "output": "d"})")),
              ElementsAre(AllOf(HasSubstr("<<b<|im_end|>>>"), HasSubstr("<<d<|im_end|>>>"))));
  EXPECT_THAT(
      marked(load(R"({"prompt": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"},)"
                  R"({"role": "user", "content": "c"}], "completion": "d"})")),
      ElementsAre(AllOf(HasSubstr("assistant\nb<|im_end|>"), HasSubstr("<<d<|im_end|>>>"))));
}

TEST_F(DatasetShapes, WithoutAChatTemplatePairsArePlainText) {
  folder_.write("tokenizer.json", read_file(fixture("tokenizers/smollm2/tokenizer.json"), kMiB));
  folder_.write("tokenizer_config.json", R"({"eos_token": "<|im_end|>"})");
  codec_ = TextCodec(folder_.path());
  EXPECT_THAT(
      marked(load(lines({R"({"prompt": "a", "completion": " b"})",
                         R"({"instruction": "a", "input": "b", "output": "c"})"}))),
      ElementsAre("a<< b<|im_end|>", "### Instruction:\na\n\n### Input:\nb\n\n### Response:\n<<c<|im_end|>"));
  EXPECT_THAT(error(kChat), HasSubstr("no chat template"));
}

TEST_F(DatasetShapes, ColumnsMapOtherNamesAndChooseTheShape) {
  const auto with = [](const char* columns) { return DatasetOptions{.read = {.columns = columns}}; };
  const auto expected = marked(load(R"({"prompt": "a", "completion": "b"})"));
  const char* row = R"({"text": "a", "chosen": "b", "rejected": "c"})";
  EXPECT_EQ(marked(load(row, with("prompt=text,completion=chosen"))), expected);
  EXPECT_EQ(marked(load_named("a.csv", "Q,A\na,b", with("instruction=Q, output=A"))), expected);
  EXPECT_THAT(error(row, with("prompt=text,completion=chosen,system=nope")),
              HasSubstr("expected the key \"nope\""));
  for (const char* columns :
       {"prompt", "prompt=", "=a", ",", "question=a", "text=a,text=b", "text=a,prompt=b"})
    EXPECT_THROW(load(row, with(columns)), UsageError) << columns;
}

std::string tool_row(const std::string& schema, const std::string& arguments) {
  return R"({"tools": [{"type": "function", "function": {"name": "f", "parameters": )" + schema +
         R"(}}], "messages": [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [)"
         R"({"function": {"name": "f", "arguments": )" +
         arguments + "}}]}]}";
}

TEST_F(DatasetShapes, Pitfall13ARowRendersAloneAsAmongRowsWithOtherTools) {
  const std::string row = tool_row(R"({"z": 1, "a": null})", R"({"z": 1})");
  const std::string alone = marked(load(row)).at(0);
  EXPECT_THAT(alone, HasSubstr(R"("parameters": {"z": 1, "a": null}})"));
  EXPECT_EQ(marked(load(lines({tool_row(R"({"b": 2})", R"({"b": 2})"), row}))).at(1), alone);
}

TEST_F(DatasetShapes, Pitfall14ToolArgumentsMayChangeTypeBetweenRows) {
  const std::string sharegpt =
      R"({"tools": "[{\"name\": \"f\", \"parameters\": {}}]", "conversations": [{"from": "human", "value": "a"},)"
      R"({"from": "function_call", "value": "{\"name\": \"f\", \"arguments\": {\"x\": 1}}"}]})";
  const auto texts = marked(load(lines({tool_row("{}", R"({"x": 1})"), tool_row("{}", R"("{\"x\":1}")"),
                                        sharegpt, tool_row("{}", R"({"x": ["y"]})")})));
  EXPECT_THAT(texts, ElementsAre(HasSubstr(R"(<<<call>f {"x": 1}</call>)"), texts[0], texts[0],
                                 HasSubstr(R"({"x": ["y"]})")));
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

TEST_F(LoadDataset, AFolderIsItsDataFilesLessTheHeldOutSplits) {
  make_folders(folder_.path() / "b");
  make_folders(folder_.path() / ".cache");
  for (const char* name : {"b/test.csv", "a.txt", "README.md", "x.png", ".cache/c.txt", "valid-0.tsv"})
    folder_.write(name, "text\nthe answer");
  const auto files = [&](bool held_out) {
    std::vector<std::string> names;
    for (const auto& source : load_dataset(folder_.path(), codec_, {.held_out = held_out}).sources)
      names.push_back(source.file.filename().string());
    return names;
  };
  EXPECT_THAT(files(false), ElementsAre("a.txt", "test.csv", "valid-0.tsv"));
  folder_.write("my_train.jsonl", kText);
  EXPECT_THAT(files(false), ElementsAre("a.txt", "my_train.jsonl"));
  EXPECT_THAT(files(true), ElementsAre("valid-0.tsv"));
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

TEST_F(DatasetShapes, AnyTextSurvivesCsvAndAJsonList) {
  const std::vector<std::string> parts = {"\"", ",", ";", "\n", "\r", " ", "\\", "]", "}", "{", "a", "\t"};
  EXPECT_TRUE(rc::check([&] {
    std::string text = "a", cell = "a";
    for (const std::string& part :
         *rc::gen::container<std::vector<std::string>>(12, rc::gen::elementOf(parts))) {
      text += part;
      cell += part == "\"" ? "\"\"" : part;
    }
    const std::vector<int32_t> ids = codec_.encode_document(text).ids;
    const std::string row = Json{{"text", text}}.dump();
    RC_ASSERT(load_named("a.json", "[" + row + "," + row + "]").examples.at(1).ids == ids);
    RC_ASSERT(load_named("a.csv", "text\n\"" + cell + "\"\n\"" + cell + "\"").examples.at(1).ids == ids);
  }));
}
#endif

}  // namespace
}  // namespace temper
