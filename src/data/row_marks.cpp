#include "data/row_marks.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "data/split_names.h"
#include "data/text_input.h"
#include "text/tokenizer/quote.h"

namespace temper {
namespace {

// Keys, as mark_name() gives them.
constexpr std::string_view kTrueIfGood[] = {
    "good",   "desirable", "kto_tag",  "accepted", "approved", "liked",    "like",     "thumbs",
    "thumb",  "thumbs_up", "thumb_up", "helpful",  "valid",    "passed",   "pass",     "success",
    "chosen", "preferred", "ok",       "keep",     "upvoted",  "feedback", "resolved", "safe"};
constexpr std::string_view kTrueIfBad[] = {
    "bad",    "undesirable", "rejected",   "disliked",  "incorrect", "wrong",        "invalid",
    "failed", "thumbs_down", "thumb_down", "downvoted", "flagged",   "hallucinated", "hallucination"};
// Their numbers may also be classes, or choices in a quiz.
constexpr std::string_view kLabels[] = {"label",     "correct",  "verdict",   "status",
                                        "judgement", "judgment", "preference"};
constexpr std::string_view kRatings[] = {"rating",        "score",        "reward",      "stars",
                                         "quality",       "vote",         "helpfulness", "correctness",
                                         "quality_score", "overall_score"};
constexpr std::string_view kWeights[] = {"weight", "sample_weight", "loss_weight"};

constexpr std::string_view kGoodWords[] = {
    "good", "desirable", "correct",  "accepted", "approved", "chosen", "pass",    "passed",
    "up",   "thumbs_up", "thumbsup", "upvote",   "like",     "liked",  "helpful", "\xF0\x9F\x91\x8D"};
constexpr std::string_view kBadWords[] = {
    "bad",     "undesirable", "incorrect", "wrong",       "rejected",    "reject",
    "fail",    "failed",      "down",      "thumbs_down", "thumbsdown",  "downvote",
    "dislike", "disliked",    "poor",      "unhelpful",   "not_helpful", "\xF0\x9F\x91\x8E"};
// Spreadsheets write TRUE and FALSE in their own language.
constexpr std::string_view kTrueWords[] = {"true", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar"};
constexpr std::string_view kFalseWords[] = {"false", "falsch", "faux", "falso", "onwaar"};

// A value as a mark, whether JSON or a table's text.
struct Mark {
  std::optional<bool> truth;     // true or false
  std::optional<bool> approval;  // a word such as "good" or "rejected"
  std::optional<double> number;  // also 1 for "yes" and "positive", and 0 for their opposites

  explicit Mark(const Json& value) {
    if (value.is_boolean()) truth = value.get<bool>();
    if (value.is_number()) number = value.get<double>();
    if (!value.is_string() || value.get_ref<const std::string&>().size() > 32) return;
    std::string text(trim_blanks(value.get_ref<const std::string&>()));
    const std::string word = plain_name(text);
    if (is_one_of(word, kTrueWords) || is_one_of(word, kFalseWords)) truth = is_one_of(word, kTrueWords);
    if (is_one_of(word, kGoodWords) || is_one_of(word, kBadWords)) approval = is_one_of(word, kGoodWords);
    if (word == "yes" || word == "y" || word == "positive" || word == "high") number = 1;
    if (word == "no" || word == "n" || word == "negative" || word == "low") number = 0;
    std::replace(text.begin(), text.end(), ',', '.');
    char* end = nullptr;
    const double parsed = std::strtod(text.c_str(), &end);
    if (end != text.c_str() && (*end == '\0' || *end == '/') && std::isfinite(parsed))
      number = parsed;  // or "2/5"
  }

  std::optional<bool> is_positive() const {
    if (truth || approval) return truth ? truth : approval;
    return number ? std::optional(*number > 0) : std::nullopt;
  }
};

std::string mark_name(std::string_view key) {
  std::string name = plain_name(key);
  if (name.ends_with("is_correct")) return "good";  // unlike "correct", it is never the number of a choice
  for (const std::string_view prefix : {"answer_", "response_", "output_", "completion_", "user_", "human_",
                                        "reviewer_", "judge_", "final_", "is_", "was_"}) {
    if (name.starts_with(prefix)) name.erase(0, prefix.size());
  }
  return name;
}

}  // namespace

RowMarks::RowMarks(std::string_view good) : takes_any_(good == "any"), key_(good.substr(0, good.rfind(':'))) {
  if (key_.size() < good.size()) value_ = good.substr(key_.size() + 1);
}

bool RowMarks::is_bad(const Json& row, std::vector<const Member*>& spare, bool is_document) {
  if (takes_any_) return false;
  bool bad = !key_.empty() && !is_chosen(row, spare);
  if (bad) reasons_.add(quote(key_));
  const auto note = [&](const std::string& key, const Json& value) {
    const Verdict verdict = judge(key, value, is_document);
    if (verdict == Verdict::kBad) reasons_.add(quote(key));
    bad = bad || verdict == Verdict::kBad;
    return verdict != Verdict::kNone;
  };
  std::erase_if(spare, [&](const Member* member) {
    if (!member->second.is_object()) return note(member->first, member->second);
    for (const auto& [key, value] : member->second.get_ref<const Json::object_t&>()) note(key, value);
    return false;
  });
  left_out_ += bad ? 1 : 0;
  return bad;
}

RowMarks::Verdict RowMarks::judge(const std::string& key, const Json& value, bool is_document) {
  const std::string name = mark_name(key);
  if (name == "split" && value.is_string()) {
    const auto& split = value.get_ref<const std::string&>();
    if (const auto found = find_split_name(split))
      (found->split == Split::kTrain ? training_split_ : other_split_) = split;
    split_key_ = key;
    return Verdict::kNone;
  }
  const bool if_good = is_one_of(name, kTrueIfGood), if_bad = is_one_of(name, kTrueIfBad);
  const bool is_rating = is_one_of(name, kRatings), is_weight = is_one_of(name, kWeights);
  if (!if_good && !if_bad && !is_weight && (is_document || (!is_rating && !is_one_of(name, kLabels))))
    return Verdict::kNone;
  const Mark mark(value);
  const std::optional<bool> positive = mark.is_positive();
  if (!positive) return Verdict::kNone;
  if (is_weight) return *positive ? Verdict::kNone : Verdict::kBad;
  // "rejected" may be an answer that is a number, and "feedback" a rating.
  const bool is_flag =
      !mark.number || (std::abs(*mark.number) <= 1 && name != "rejected" && name != "chosen");
  if (if_bad) return !is_flag || mark.approval ? Verdict::kNone : *positive ? Verdict::kBad : Verdict::kGood;
  if (!mark.number || (if_good && is_flag && name != "feedback"))
    return *positive ? Verdict::kGood : Verdict::kBad;
  if (if_good && name != "feedback") return Verdict::kNone;
  constexpr size_t kMostKeys = 100;
  if (ranges_.size() < kMostKeys || ranges_.contains(key)) {
    Range& range =
        ranges_.try_emplace(key, Range{*mark.number, *mark.number, is_rating || if_good}).first->second;
    range.lowest = std::min(range.lowest, *mark.number);
    range.highest = std::max(range.highest, *mark.number);
  }
  return Verdict::kNone;
}

bool RowMarks::is_chosen(const Json& row, std::vector<const Member*>& spare) const {
  const auto is_key = [&](const std::string& key) { return plain_name(key) == plain_name(key_); };
  std::erase_if(spare, [&](const Member* member) { return is_key(member->first); });
  const Json* value = nullptr;
  for (const auto& [key, outer] : row.get_ref<const Json::object_t&>()) {
    if (is_key(key)) value = &outer;
    if (value == nullptr && outer.contains(key_)) value = &outer[key_];
  }
  if (value == nullptr || value->is_null() || *value == Json("")) return false;
  const Mark mark(*value);
  if (!value_) {
    if (const std::optional<bool> positive = mark.is_positive()) return *positive;
    fail("{}: expected true, false or a number, found {}; good=KEY:VALUE in --columns names the good value",
         quote(key_), quote(to_text(*value)));
  }
  const std::string text = value->is_string() ? value->get<std::string>() : to_text(*value);
  const std::optional<double> least = Mark(*value_).number;
  const bool is_threshold = least && mark.number && value_->find_first_of("0123456789") != std::string::npos;
  return is_threshold ? *mark.number >= *least : plain_name(text) == plain_name(*value_);
}

void RowMarks::finish(std::string_view data, int64_t rows, const ColumnMap& columns) const {
  const auto flag = [&](const std::string& good) {
    ColumnMap with = columns;
    with["good"] = good;
    return columns_flag(with);
  };
  for (const auto& [key, range] : ranges_) {
    // The scale of a rating is not known, but its lower half is bad on any.
    const bool has_low = range.is_rating ? range.lowest <= std::max(range.highest / 2, 0.0)
                                         : range.lowest <= 0 && range.highest <= 1;
    if (!has_low || !key_.empty()) continue;
    fail(
        "{}: {} goes from {} to {}, so some answers may be marked as bad; {} trains only the rows with at "
        "least "
        "that value, and {} trains all",
        data, quote(key), range.lowest, range.highest,
        flag(fmt::format("{}:{}", key, range.highest > 0 ? range.highest : 1)), flag("any"));
  }
  if (key_.empty() && !training_split_.empty() && !other_split_.empty()) {
    fail("{}: {} marks some rows as {}; {} leaves them out, and {} reads all", data, quote(split_key_),
         quote(other_split_), flag(split_key_ + ":" + training_split_), flag("any"));
  }
  if (left_out_ == 0) return;
  if (left_out_ == rows)
    fail("{}: nothing to train on: by {}, no row is good; {} trains all", data, reasons_.text(), flag("any"));
  warn("{}: {} of {} rows left out, as {} marks them as bad", data, left_out_, rows, reasons_.text());
}

}  // namespace temper
