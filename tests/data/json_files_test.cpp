#include "data/files/json_text.h"
#include "data/files/text_input.h"
#include "data/load_dataset.h"

namespace temper {
namespace {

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

TEST_F(LoadDataset, JsonLinesAreReadUnderAnyName) {
  for (const char* name : {"a", "a.txt", "a.csv", "a.json", "a.parquet"})
    EXPECT_EQ(marked(load_named(name, lines({kText, kChat}))), marked(load(lines({kText, kChat})))) << name;
}

TEST_F(DatasetShapes, EveryLayoutOfJsonGivesItsRows) {
  const std::string a = R"({"prompt": "a", "completion": "b"})", c = R"({"prompt": "c", "completion": 1.50})";
  const std::string first = R"([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])";
  const std::string second =
      R"([{"role": "user", "content": "c"}, {"role": "assistant", "content": "1.50"}])";
  const std::string layouts[] = {
      R"({"version": 1, "tags": [{"x": 1}], "data": [)" + a + "," + c + R"(], "more": {}})",
      "{\n \"conversations\": [\n" + a + ",\n" + c + "\n ]\n}\n",
      R"({"ok": true, "result": {"n": 2, "data": [)" + a + "," + c + "]}}",
      R"({"art": [)" + a + R"(], "maths": [)" + c + "]}",
      R"({"schema": {"fields": [{"name": "prompt"}]}, "data": [)" + a + "," + c + "]}",
      R"({"0": )" + a + R"(, "1": )" + c + "}",
      R"({"prompt": {"0": "a", "7": "c"}, "completion": {"0": "b", "7": 1.50}})",
      R"({"prompt": ["a", "c"], "completion": ["b", 1.50]})",
      R"({"columns": ["prompt", "completion"], "index": [0, 1], "data": [["a", "b"], ["c", 1.50]]})",
      R"({"messages": {"0": )" + first + R"(, "1": )" + second + "}}",
      R"({"data": [)" + first + "," + second + "]}",
      "[" + first + "," + second + "]",
      first + "\n" + second,
      "[" + a + "]\n[" + c + ",]",
      "// It's mine\n[" + a + ", // one\n" + c + "]",
      a + ",\n# two\n" + c + ",\n",
      a + c,
      a + "\n\xEF\xBB\xBF" + c,
      "{\"prompt\": \"a\", // it's\n \"completion\": \"b\",\n},\n" + c,
      "{'prompt': 'a', 'completion': 'b', 'x': (None, True)}\n"s +
          R"({"prompt": "c", "input": NaN, "completion": 1.50})"};
  for (const std::string& bytes : layouts) expect_pairs("a.json", bytes, {{"a", "b"}, {"c", "1.50"}});
  expect_pairs("a.txt", "[" + a + "]", {{"a", "b"}});
  expect_pairs("a.json", R"({"examples": [)" + c + "], " + a.substr(1), {{"a", "b"}});
  expect_pairs("a.json", R"({"data": [{"x": "a", "y": "b"}]})", {{"a", "b"}},
               {.columns = "prompt=x,completion=y"});
}

TEST_F(DatasetShapes, AWrappedListMayBeLongerThanARow) {
  const std::string row = R"({"text": "a"})" + std::string(kMaxRowBytes / 2, ' ');
  EXPECT_EQ(load_named("a.json", R"({"data": [)" + row + "," + row + "," + kText + "]}").rows_read, 3);
}

TEST_F(DatasetShapes, AmbiguousJsonIsRefusedWithTheCause) {
  const std::string rows = "["s + kText + "]";
  const std::pair<std::string, const char*> cases[] = {
      {R"({"prompt": "a", "completion": "b", "completion": "c"})", "\"completion\" is given twice"},
      {R"({"messages": [{"role": "user", "content": "a", "role": "assistant", "content": "b"}]})",
       "\"content\" is given twice"},
      {R"({"train": )" + rows + R"(, "test": )" + rows + "}", "the splits \"train\" and \"test\""},
      {R"({"system": "s", "data": )" + rows + "}", "\"system\" stands beside the list"},
      {R"({"prompt": ["a", "c"], "completion": ["b"]})", "expected 2 values in \"completion\""},
      {R"({"data": [{"x": "a", "y": "b"}]})", "--columns prompt=x,completion=y"},
      {R"({"text": "C:\Users"})", "not valid JSON"}};
  for (const auto& [bytes, cause] : cases)
    EXPECT_THAT(refusal("a.json", bytes), AllOf(HasSubstr("a.json:1: "), HasSubstr(cause)));
  EXPECT_EQ(load(R"({"id": 1, "id": 2, "text": "a"})").rows_read, 1);
}

TEST(LooseJson, ReadsWhatNumpyPrintsOfNestedArrays) {
  EXPECT_EQ(
      parse_loose_json("[array(['a', 'b'], dtype=object)\n array([np.int64(3)], dtype='<i8')]", "x", 1, {})
          .dump(),
      R"([["a","b"],[3]])");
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

TEST(LooseJson, AnyTextSurvivesPythonsQuoting) {
  const std::vector<std::pair<std::string, std::string>> parts = {
      {"'", "\\'"},          {"\"", "\""}, {"\\", "\\\\"}, {"\n", "\\n"},  {"\x1B", "\\x1b"},
      {"😀", "\\U0001f600"}, {"//", "//"}, {",]", ",]"},   {"} {", "} {"}, {"None", "None"}};
  EXPECT_TRUE(rc::check([&] {
    std::string text, spelling = "[{'a': '";
    for (const auto& [plain, escaped] : *rc::gen::container<Pairs>(rc::gen::elementOf(parts))) {
      text += plain;
      spelling += escaped;
    }
    spelling += "'}]";
    RC_ASSERT(parse_loose_json(spelling, "x", 1, {})[0]["a"] == text);
    RC_ASSERT(ValueScanner().scan(spelling + "]") == spelling.size());
  }));
}

TEST_F(DatasetShapes, ADamagedLayoutLoadsOrIsNamedInOneLine) {
  testing::internal::CaptureStderr();
  EXPECT_TRUE(rc::check([&] {
    auto bytes = *rc::gen::element<std::string>(
        R"({"v": 1, "data": [{"text": "a"}]})", R"({"text": {"0": "a"}})",
        R"({"columns": ["text"], "data": [["a"]]})", R"({"0": {"text": "a"}})");
    bytes.replace(*rc::gen::resize(100, rc::gen::inRange<size_t>(0, bytes.size())), *rc::gen::inRange(0, 4),
                  1, *rc::gen::elementOf("{}[](),:'\"/#\\1\n"s));
    try {
      RC_ASSERT(load_named("a.json", bytes).rows_read > 0);
    } catch (const Error& failure) {
      const std::string message = failure.what();
      RC_ASSERT(message.find("a.json:") != std::string::npos && message.find('\n') == std::string::npos);
    }
  }));
  const std::string report = testing::internal::GetCapturedStderr();
  EXPECT_FALSE(HasFailure()) << report;
}
#endif

}  // namespace
}  // namespace temper
