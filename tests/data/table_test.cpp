#include <array>

#include "data/load_dataset.h"

namespace temper {
namespace {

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

TEST_F(DatasetShapes, TablesAreReadAsPeopleAndSpreadsheetsSaveThem) {
  for (const char* bytes :
       {"Support answers, exported in March\r\n\r\nprompt,completion\r\na,b c\r\nd,e\r\n",
        "\"Best\" answers;\nBy;Ann\n;\nprompt;completion\na;b c\nd;e",
        "Messages,\nprompt,completion\na,b c\nd,e",
        "Exported by,Ann\nDate,2024\nprompt,completion\na,b c\nd,e",
        "prompt;completion;price, EUR\na;b c;3,5\nd;e;1", "sep=:\nprompt:completion\na:b c\nd:e",
        "prompt\tcompletion\na\tb c\nd\te", "prompt | completion\na | b c\nd | e",
        "prompt, completion\na, \"b c\"\nd, e", "\"prompt\", \"completion\"\n\"a\", \"b c\"\n\"d\", \"e\"",
        " Prompt ,Completion\xC2\xA0\na,b c\nd,e", ",prompt,completion\n0,a,b c\n1,d,e",
        "prompt,completion,,\na,b c,,\n,,,\nd,e\n,,,\n", "prompt,completion\na,b c,\n  \nd,e,,",
        "id,prompt,completion,cost\n,,,EUR\n1,a,b c,2\n2,d,e,3\nTotal,,,5",
        "prompt,completion,note,note\na,b c,x,y\nd,e",
        "prompt,completion\na,b c\n\xEF\xBB\xBF\"prompt\",completion\nd,e"})
    expect_pairs("a.csv", bytes, {{"a", "b c"}, {"d", "e"}});
  expect_pairs("a.csv", "Title\n\nFrage;Antwort\na;b", {{"a", "b"}},
               {.columns = "prompt=Frage,completion=Antwort"});
  expect_pairs("a.csv", "prompt,completion\nquestion,answer\n a , b ",
               {{"question", "answer"}, {" a ", " b "}});
}

TEST_F(DatasetShapes, OneColumnHasNoDelimiter) {
  EXPECT_EQ(marked(load_named("a.csv", "text\na, b; c\n\"d\ne\"")),
            marked(load(lines({R"({"text": "a, b; c"})", R"({"text": "d\ne"})"}))));
}

TEST_F(DatasetShapes, ValuesKeepTheirLineEndsUnlessTheWholeFileWasConverted) {
  expect_pairs("a.csv", "prompt,completion\r\n\"a\r\n\r\nb\",c\r\n", {{"a\n\nb", "c"}});
  expect_pairs("a.csv", "prompt,completion\r\"a\rb\",c\r", {{"a\nb", "c"}});
  expect_pairs("a.csv", "prompt,completion\r\n\"a\r\nb\",\"c\nd\"\r\n", {{"a\r\nb", "c\nd"}});
}

TEST_F(DatasetShapes, QuotesAreTextInATableThatWasWrittenWithoutQuoting) {
  const std::string header = "prompt\tcompletion\n";
  expect_pairs("a.tsv", header + "a\t\"Yes\"\nGo on\t\"Run,\" she said.\n",
               {{"a", "\"Yes\""}, {"Go on", "\"Run,\" she said."}});
  expect_pairs("a.tsv", header + "a\t\"To be\nb\tc\n", {{"a", "\"To be"}, {"b", "c"}});
  expect_pairs("a.csv", "prompt,completion\na,\"Run\" she said\n", {{"a", "\"Run\" she said"}});
  expect_pairs("a.tsv", "id\tprompt\tcompletion\n1\t\"a\nb\"\tc\n2\t\"d\ne\"\t\n",
               {{"a\nb", "c"}, {"d\ne", ""}});
  expect_pairs("a.tsv", header + "a\t\"if x:\n\ty\"\n", {{"a", "if x:\n\ty"}});
  expect_pairs("a.tsv", header + "a\t\"b \"\"c\"\"\nd\te\"\n", {{"a", "b \"c\"\nd\te"}});
}

TEST_F(DatasetShapes, AmbiguousOrDamagedTablesAreRefusedWithTheCause) {
  const std::array<const char*, 3> files[] = {
      {"a.tsv", "prompt\tcompletion\na\t\"To be\nb\tc\nd\t12\"\ne\tf\n",
       "a.tsv:2: a quote opens a value here and one on line 4"},
      {"a.tsv", "prompt\tcompletion\na\t\"b, c\"\nd\t\"e,",
       "a.tsv:3: a quoted value in this row is never closed"},
      {"a.csv", "prompt,completion\na,\"b \\\"c\\\" d\"\n", "a.csv:2: a quoted value goes on"},
      {"a.csv", "prompt,completion\na,b, c\n", "a.csv:2: expected 2 values"},
      {"a.tsv", "prompt\tcompletion\tnote\na\t\"To be\nd\t12\"\t\t\n", "a.tsv:2: a quote opens"},
      {"a.csv", "prompt,completion\n\"a\" ,b\n", "a.csv:2: a quoted value goes on"},
      {"a.csv", "text,source\na\nb,c\n", "a.csv:2: expected 2 values"},
      {"a.csv", "Title\n\nFrage,Antwort\na,b\n",
       "prompt=Frage,completion=Antwort (line 3 is taken for the header)"},
      {"a.csv", "kind,body\nx,a\ntext,b\ny,c\n", "(line 1 is taken for the header)"},
      {"a.csv", "```csv\ntext\na\n```\n", "code fence"},
      {"a.csv", "Frage,Antwort\nq,a\nb,c\n", "prompt=Frage,completion=Antwort"},
      {"a.txt", "Export\n\nFrage\tAntwort\na\tb\n",
       "a.txt:3: this looks like a table with the header \"Frage"},
      {"a.txt", "Frage\tAntwort\na\tb\n", "looks like a table"}};
  for (const auto& [name, bytes, cause] : files) EXPECT_THAT(refusal(name, bytes), HasSubstr(cause));
}

TEST_F(DatasetShapes, ATableIsRecognisedUnderOtherNames) {
  for (const char* name : {"a.txt", "a", "a.xls", "a.jsonl"}) {
    expect_pairs(name, "prompt\tcompletion\r\nWhere, then?\t\"Here, \"\"x\"\"\"\r\n",
                 {{"Where, then?", "Here, \"x\""}});
    expect_pairs(name, "Title\n\nquestion,answer\na,b\n", {{"a", "b"}});
  }
  expect_pairs("a.txt", "messages\n\"[{'from': 'human', 'value': 'a'}, {'from': 'gpt', 'value': 'b'}]\"",
               {{"a", "b"}});
  expect_pairs("a.txt", "x\ty\na\tb\n", {{"a", "b"}}, {.columns = "prompt=x,completion=y"});
  for (const char* prose : {"Question, answer\nis how it goes.\n", "\tIndented\n\tlines\n", "text\na\n",
                            "One, two\nthree, four\n"})
    EXPECT_THAT(load_named("a.txt", prose).shapes, HasSubstr("plain text")) << prose;
  EXPECT_EQ(load_named("a.txt", "x\ty\na\tb\n", {.read = {.text_rows = "line"}}).rows_read, 2);
}

TEST_F(DatasetShapes, MessagesInPythonsNotationAreMessages) {
  const std::string user = "{'role': 'user', 'content': 'it\\'s \\xa0\\U0001f600'}";
  const std::string answer = R"({'content': ""it's\n"", 'role': 'assistant', 'name': None})";
  for (const std::string& bytes :
       {"messages\n\"[" + user + ", " + answer + "]\"", "messages\n\"[" + user + "\n " + answer + "]\"",
        "prompt,completion\n\"[" + user + "]\",\"[" + answer + "]\"",
        "prompt,completion\n\"[" + user + "]\",\"" + answer + "\"",
        "prompt,completion\nit's \xC2\xA0😀,\"[" + answer + "]\""})
    expect_pairs("a.csv", bytes, {{"it's \xC2\xA0😀", "it's\n"}});
  expect_pairs("a.csv", "prompt,completion\n\"[" + user + "] is what?\",b",
               {{"[" + user + "] is what?", "b"}});
  EXPECT_THAT(refusal("a.csv", "prompt,completion\n\"[" + user + "\n ...\n " + user + "]\",b"),
              HasSubstr("a.csv:2: \"prompt\""));
}

#if __has_include(<rapidcheck.h>)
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

TEST_F(DatasetShapes, AnyTableLoadsOrIsNamedInOneLine) {
  const std::vector<std::string> parts = {"\"", ",",    ";",      "\t",         "\n",   "\r",  " ",
                                          "a",  "text", "prompt", "completion", "sep=", "\xE9"};
  testing::internal::CaptureStderr();
  EXPECT_TRUE(rc::check([&] {
    std::string bytes;
    for (const std::string& part : *rc::gen::container<std::vector<std::string>>(rc::gen::elementOf(parts)))
      bytes += part;
    const std::string name = *rc::gen::element<std::string>("a.csv", "a.tsv", "a.txt");
    try {
      RC_ASSERT(load_named(name, bytes).rows_read > 0);
    } catch (const Error& failure) {
      const std::string message = failure.what();
      RC_ASSERT(message.find(name + ":") != std::string::npos && message.find('\n') == std::string::npos);
    }
  }));
  const std::string report = testing::internal::GetCapturedStderr();
  EXPECT_FALSE(HasFailure()) << report;
}
#endif

}  // namespace
}  // namespace temper
