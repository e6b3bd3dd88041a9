#include <array>

#include "data/load_dataset.h"

namespace temper {
namespace {

class MarkedRows : public DatasetShapes {
 protected:
  static std::string good_and_bad(const std::string& key, const std::string& good, const std::string& bad) {
    return lines({fmt::format(R"({{"prompt": "2+2?", "completion": "4", "{}": {}}})", key, good),
                  fmt::format(R"({{"prompt": "2+2?", "completion": "5", "{}": {}}})", key, bad)});
  }

  const Pairs good_ = {{"2+2?", "4"}}, both_ = {{"2+2?", "4"}, {"2+2?", "5"}};
};

TEST_F(MarkedRows, RowsMarkedAsBadAreLeftOutAlsoUnderColumns) {
  const std::array<const char*, 3> marks[] = {
      {"label", "true", "false"},
      {"Label", "\"good\"", "\"BAD\""},
      {"kto_tag", "true", "false"},
      {"is_correct", "1", "0"},
      {"isCorrect", "\"yes\"", "\"no\""},
      {"correct", "true", "false"},
      {"thumbs", "\"up\"", "\"down\""},
      {"thumbs_up", "1", "-1"},
      {"user_feedback", "\"👍\"", "\"👎\""},
      {"rating", "\"thumbs up\"", "\"thumbs down\""},
      {"is_bad", "false", "true"},
      {"answer_correct", "true", "false"},
      {"rejected", "false", "true"},
      {"status", "\"approved\"", "\"rejected\""},
      {"review_status", "\"approved\"", "\"rejected\""},
      {"Correct?", "true", "false"},
      {"meta.thumbs", "1", "0"},
      {"metadata", R"("{'is_correct': True}")", R"("{'is_correct': False}")"},
      {"kto_label", "true", "false"},
      {"exclude", "false", "true"},
      {"outcome", "\"success\"", "\"failure\""},
      {"type", "\"chosen\"", "\"rejected\""},
      {"meta", R"({"is_correct": true})", R"({"is_correct": false})"}};
  for (const auto& [key, good, bad] : marks) {
    expect_pairs("a.jsonl", good_and_bad(key, good, bad), good_);
    expect_pairs("a.jsonl", good_and_bad(key, good, bad), good_,
                 {.columns = "prompt=prompt,completion=completion"});
  }
  expect_pairs("a.csv", "prompt,completion,label\n2+2?,4,TRUE\n2+2?,5,FALSE\n2+2?,6,FALSCH", good_);
  expect_pairs("a.csv", "prompt,completion,isCorrect\n2+2?,4,1\n2+2?,5,0", good_);
  expect_pairs("a.jsonl", good_and_bad("weight", "1", "0"), good_, {.columns = "prompt=prompt"});
}

TEST_F(MarkedRows, TheyAreCounted) {
  const std::string chat = std::string(kChat).substr(1);
  std::string said;
  const Dataset dataset =
      load_with_warnings(lines({R"({"label": false, )" + chat, R"({"label": true, )" + chat}), {}, said);
  EXPECT_THAT(lines_of(dataset), ElementsAre(2));
  EXPECT_EQ(dataset.rows_read, 2);
  EXPECT_THAT(said, testing::EndsWith("1 of 2 rows left out, as \"label\" marks them as bad\n"));
  EXPECT_THAT(error(good_and_bad("label", "false", "false")), HasSubstr("no row is good"));
}

TEST_F(MarkedRows, NumbersThatMayMarkBadRowsNeedAChoice) {
  const std::array<std::string, 3> marks[] = {{"label", "1", "0"},
                                              {"rating", "5", "1"},
                                              {"score", "0.9", "0.2"},
                                              {"reward", "1", "-1"},
                                              {"feedback", "5", "2"}};
  for (const auto& [key, good, bad] : marks) {
    const std::string rows = good_and_bad(key, good, bad), choice = fmt::format("good={}:{}", key, good);
    EXPECT_THAT(refusal("a.jsonl", rows, {.skip_bad_rows = true}),
                AllOf(HasSubstr("--columns " + choice + " "), HasSubstr("--columns good=any ")));
    EXPECT_THAT(refusal("a.jsonl", rows, {.columns = "prompt=prompt"}), HasSubstr("prompt=prompt," + choice));
    expect_pairs("a.jsonl", rows, good_, {.columns = choice});
    expect_pairs("a.jsonl", rows, both_, {.columns = "good=any"});
  }
  expect_pairs("a.jsonl", good_and_bad("mine", "1", "0"), good_, {.columns = "good=mine"});
  EXPECT_THAT(error(good_and_bad("Rating (1-5)", "5", "1")), HasSubstr("'good=Rating (1-5):5'"));
  expect_pairs("a.jsonl", good_and_bad("meta", R"("{'score': 5}")", R"("{'score': 1}")"), good_,
               {.columns = "good=score:5"});
}

TEST_F(MarkedRows, RowsOfATestSplitNeedAChoice) {
  const std::string rows = good_and_bad("split", "\"train\"", "\"test\"");
  EXPECT_THAT(error(rows), HasSubstr("--columns good=split:train "));
  expect_pairs("a.jsonl", rows, good_, {.columns = "good=split:train"});
}

TEST_F(MarkedRows, ClassesAndHighRatingsAreNoMarks) {
  expect_pairs("a.jsonl", good_and_bad("label", "7", "0"), both_);
  expect_pairs("a.jsonl", good_and_bad("rating", "5", "4"), both_);
  expect_pairs("a.jsonl", R"({"text": "a", "label": false})", {{"a", "false"}},
               {.columns = "prompt=text,completion=label"});
  EXPECT_EQ(load(R"({"text": "a", "label": false, "score": 0})").examples.size(), 1U);
}

TEST_F(MarkedRows, ALabelThatTheAnswersRestateIsAClass) {
  const std::array<std::string, 5> tables[] = {{"label", "true", "true", "false", "false"},
                                               {"label", "Yes.", "TRUE", "No.", "FALSE"},
                                               {"label", "positive", "1", "negative", "0"},
                                               {"status", "approved", "approved", "rejected", "rejected"},
                                               {"rating", "5", "5", "1", "1"}};
  for (const auto& [key, yes, high, no, low] : tables)
    expect_pairs("a.csv", fmt::format("prompt,completion,{}\nb,{},{}\na,{},{}", key, no, low, yes, high),
                 {{"b", no}, {"a", yes}});
  expect_pairs("a.csv", "text,label,label_text\na,1,spam\nb,0,ham", {{"a", "spam"}, {"b", "ham"}},
               {.columns = "prompt=text,completion=label_text"});
  expect_pairs("a.jsonl",
               lines({R"({"prompt": "a", "completion": {"valid":false}, "valid": false})",
                      R"({"prompt": "b", "completion": {"valid":true}, "valid": true})"}),
               {{"a", R"({"valid":false})"}, {"b", R"({"valid":true})"}});
  expect_pairs("a.csv", "prompt,completion,label\na,Yes,true\na,No,false", {{"a", "Yes"}});
}

TEST_F(MarkedRows, ANumberThatDecidesTheAnswerIsAClass) {
  std::string numbers = "prompt,completion,label\n", truths = numbers;
  for (int i = 0; i < 10; ++i) {
    numbers += fmt::format("{},{}\n", i, i % 2 == 0 ? "ham,0" : "spam,1");
    truths += fmt::format("{},{}\n", i, i % 2 == 0 ? "ham,false" : "spam,true");
  }
  EXPECT_EQ(load_named("a.csv", numbers).examples.size(), 10U);
  EXPECT_THAT(refusal("a.csv", numbers + "x,ham,1"), HasSubstr("good=label:1"));
  EXPECT_THAT(refusal("a.csv", truths), HasSubstr("or be content"));
}

TEST_F(MarkedRows, AKeyThatMayBeContentNeedsAChoice) {
  for (const char* rest :
       {"status\na,b,open\nc,d,failed", "helpful\na,b,0\nc,d,12", "type\na,b,up\nc,d,down\ne,f,left",
        "label\na,No,false\nc,d,true", "label\na,No,false\na,Yes,true"}) {
    const std::string table = "prompt,completion,"s + rest;
    EXPECT_THAT(refusal("a.csv", table), AllOf(HasSubstr("or be content"), HasSubstr("good=any")));
    EXPECT_EQ(std::ssize(load_named("a.csv", table, {.read = {.columns = "good=any"}}).examples),
              std::ranges::count(table, '\n'));
  }
}

TEST_F(MarkedRows, ADocumentIsLeftOutOnlyByAMarkOfTheRowItself) {
  EXPECT_THAT(lines_of(load(lines({R"({"text": "a b", "like": 0, "resolved": false})",
                                   R"({"text": "c d", "keep": false})"}))),
              ElementsAre(1));
}

}  // namespace
}  // namespace temper
