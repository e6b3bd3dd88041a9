#include "data/text/equal_rows.h"

#include "support/support.h"

namespace temper {
namespace {

// Each letter is a token, and capitals are targets. A leading + continues the chat before it.
std::vector<Example> lettered(const std::vector<std::string>& rows) {
  std::vector<Example> examples;
  for (const std::string& row : rows) {
    Example example{.ids = {0}, .trained = {false}, .line = std::ssize(examples)};
    example.continues_chat = row.starts_with('+');
    for (const char letter : row.substr(example.continues_chat ? 1 : 0)) {
      example.ids.push_back(std::tolower(letter));
      example.trained.push_back(std::isupper(letter) != 0);
    }
    examples.push_back(example);
  }
  return examples;
}

// The examples' places, with a bar after each group.
std::string groups_of(const std::vector<std::string>& rows) {
  const std::vector<Example> examples = lettered(rows);
  std::string text;
  for (const Rows& group : related_rows(rows_of(examples))) {
    for (const Example* example : group) text += std::to_string(example->line);
    text += "|";
  }
  return text;
}

TEST(EqualRows, EqualRowsAndEqualPromptsAreGrouped) {
  EXPECT_EQ(groups_of({"aX", "bX", "aX", "cY"}), "02|1|3|");
  EXPECT_EQ(groups_of({"aX", "bX", "aY", "cY"}), "02|1|3|");
  EXPECT_EQ(groups_of({"AB", "AC", "AB", "D", "E"}), "02|1|3|4|");  // plain text has no prompt
}

TEST(EqualRows, AChatGoesWithItsBeginningButNotWithOthersThatOpenAlike) {
  EXPECT_EQ(groups_of({"aXbY", "cZ", "aX", "dZ"}), "02|1|3|");
  EXPECT_EQ(groups_of({"aXbY", "aXcY", "dZ", "eZ"}), "0|1|2|3|");
  EXPECT_EQ(groups_of({"aX", "+axbY", "cZ", "aX", "+axbY", "dZ", "aX", "eZ"}), "01346|2|5|7|");
}

TEST(EqualRows, APromptThatMostRowsShareIsATask) {
  EXPECT_EQ(groups_of({"aW", "aX", "aY", "aZ", "aW"}), "04|1|2|3|");
}

TEST(EqualRows, OverlapCountsHeldOutRows) {
  const std::vector<Example> trained = lettered({"aX", "bXcY"});
  const std::vector<Example> held = lettered({"aX", "aX", "aY", "bX", "dX", "+dxeY"});
  const Overlap overlap = overlap_of(rows_of(held), rows_of(trained));
  EXPECT_EQ(overlap.equal, 2);
  EXPECT_EQ(overlap.same_prompt, 2);
  EXPECT_EQ(count_rows(rows_of(held)), 5);
  EXPECT_EQ(count_distinct_rows(rows_of(held)), 4);
}

}  // namespace
}  // namespace temper
