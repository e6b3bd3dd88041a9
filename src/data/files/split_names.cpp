#include "data/files/split_names.h"

#include <cctype>
#include <utility>

#include "data/files/field_names.h"

namespace temper {

std::vector<std::string> words_of_name(std::string_view name) {
  static constexpr std::string_view kFillers[] = {"",      "data", "dataset", "set",
                                                  "split", "of",   "part",    "shard"};
  std::vector<std::string> words(1);
  for (const char c : plain_name(name)) {
    if (std::isalpha(static_cast<unsigned char>(c)) != 0 || (c & 0x80) != 0) {
      words.back() += c;
    } else if (c != '_' || words.back() != "held") {  // "held out" is one word
      words.emplace_back();
    }
  }
  std::erase_if(words, [](const std::string& word) { return is_one_of(word, kFillers); });
  return words;
}

std::optional<SplitName> find_split_name(std::string_view name) {
  using enum Split;
  static constexpr std::pair<std::string_view, Split> kWords[] = {
      {"train", kTrain},    {"training", kTrain},   {"valid", kValid},   {"validation", kValid},
      {"validate", kValid}, {"val", kValid},        {"dev", kValid},     {"eval", kValid},
      {"holdout", kValid},  {"evaluation", kValid}, {"heldout", kValid}, {"test", kTest},
      {"testing", kTest}};
  std::vector<std::string> words = words_of_name(name);
  // Among other words, as in "unit_tests", a plural is a subject.
  if (words.size() == 1 && (words[0] == "tests" || words[0] == "evals"))
    return SplitName{words[0] == "tests" ? kTest : kValid, words[0], {}};
  for (size_t i = words.size(); i-- > 0;) {
    for (const auto& [word, split] : kWords) {
      if (!words[i].starts_with(word)) continue;
      const std::string ending = words[i].substr(word.size());
      if (!ending.empty() && ending != "set" && ending != "data") continue;
      words.erase(words.begin() + static_cast<ptrdiff_t>(i));
      return SplitName{split, std::string(word), std::move(words)};
    }
  }
  return std::nullopt;
}

}  // namespace temper
