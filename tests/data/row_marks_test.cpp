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

}  // namespace
}  // namespace temper
