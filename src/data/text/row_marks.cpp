#include "data/text/row_marks.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/quote.h"
#include "base/strings.h"
#include "data/files/json_text.h"
#include "data/files/split_names.h"

namespace temper {
namespace {

// Keys, as mark_name() gives them.
constexpr std::string_view kTrueIfGood[] = {
    "good",     "desirable", "kto_tag",   "accepted",  "approved", "liked",   "like",
    "thumbs",   "thumb",     "thumbs_up", "thumb_up",  "helpful",  "valid",   "passed",
    "pass",     "success",   "chosen",    "preferred", "ok",       "keep",    "upvoted",
    "feedback", "resolved",  "safe",      "desired",   "accept",   "include", "included"};
constexpr std::string_view kTrueIfBad[] = {
    "bad",          "undesirable",   "rejected",    "disliked",        "incorrect", "wrong",
    "invalid",      "failed",        "thumbs_down", "thumb_down",      "downvoted", "flagged",
    "hallucinated", "hallucination", "undesired",   "reject",          "exclude",   "excluded",
    "discard",      "skip",          "ignore",      "negative_example"};
// A document's other keys, such as "liked" and "resolved", describe its subject.
constexpr std::string_view kMarksOfDocuments[] = {"good",    "desirable", "kto_tag",     "keep",
                                                  "include", "bad",       "undesirable", "rejected",
                                                  "flagged", "exclude",   "discard"};
// Keys that are marks only with a word such as "rejected".
constexpr std::string_view kRemarks[] = {"result", "outcome", "evaluation", "assessment", "decision",
                                         "review", "grade",   "tag",        "type"};
// Keys whose numbers may also be classes, or choices in a quiz.
constexpr std::string_view kLabels[] = {"label",     "correct",  "verdict",   "status",
                                        "judgement", "judgment", "preference"};
constexpr std::string_view kRatings[] = {"rating",        "score",        "reward",      "stars",
                                         "quality",       "vote",         "helpfulness", "correctness",
                                         "quality_score", "overall_score"};
constexpr std::string_view kWeights[] = {"weight", "sample_weight", "loss_weight"};

constexpr std::string_view kGoodWords[] = {
    "good",    "desirable", "correct",   "accepted", "approved",        "chosen", "pass",
    "passed",  "up",        "thumbs_up", "thumbsup", "upvote",          "like",   "liked",
    "helpful", "ok",        "success",   "accept",   "\xF0\x9F\x91\x8D"};
constexpr std::string_view kBadWords[] = {
    "bad",    "undesirable", "incorrect",   "wrong",      "rejected",        "reject",  "fail",
    "failed", "down",        "thumbs_down", "thumbsdown", "downvote",        "dislike", "disliked",
    "poor",   "unhelpful",   "not_helpful", "failure",    "\xF0\x9F\x91\x8E"};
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
    std::ranges::replace(text, ',', '.');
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

// The truth value of an answer such as "No." or "true". "Good" and "wrong" are left out: they could be said
// of an answer.
std::optional<bool> yes_or_no(std::string_view answer) {
  if (answer.ends_with('.')) answer.remove_suffix(1);
  const Mark mark{Json(answer)};
  if (mark.approval || (mark.number && answer.find_first_of("0123456789") != std::string_view::npos))
    return std::nullopt;
  return mark.is_positive();
}

// Tables hold an object as its text. Null for any other member.
Json metadata_in_text(const RowMember& member) {
  if (!member.second.is_string() || !plain_name(member.first).starts_with("meta")) return nullptr;
  const auto& text = member.second.get_ref<const std::string&>();
  try {
    return text.starts_with('{') ? parse_loose_json(text, quote(member.first), 1, {}) : Json();
  } catch (const Error&) {  // it is not trained, so it may be anything
    return nullptr;
  }
}

std::string mark_name(std::string_view key) {
  key = key.substr(0, key.find_first_of("?(:"));                  // as in "Correct?" and "Rating (1-5)"
  std::string name = plain_name(key.substr(key.rfind('.') + 1));  // pandas flattens objects to "meta.rating"
  if (name.ends_with("is_correct")) return "good";  // unlike "correct", it is never the number of a choice
  if (name == "review_status" || name == "kto_label" || name == "binary_label")
    return name.substr(name.find('_') + 1);
  for (const std::string_view prefix : {"answer_", "response_", "output_", "completion_", "user_", "human_",
                                        "reviewer_", "judge_", "final_", "is_", "was_"}) {
    if (name.starts_with(prefix)) name.erase(0, prefix.size());
  }
  return name;
}

constexpr size_t kMostClasses = 200, kPromptsCompared = 100;
constexpr int64_t kFewestRows = 10;

std::string class_name(const Json& value) {
  return plain_name(value.is_string() ? value.get<std::string>() : to_text(value));
}

// As "1" does for 1, {"status": "failed"} for "failed", and the column "label_text" for "label".
bool restates(const Exchange& exchange, const std::string& key, const Json& value) {
  if (plain_name(exchange.answer_key).starts_with(plain_name(key) + "_")) return true;
  if (!exchange.answer.starts_with('{')) return plain_name(exchange.answer) == class_name(value);
  try {
    const Json object = parse_json(exchange.answer, "the answer");
    return object.contains(key) && class_name(object[key]) == class_name(value);
  } catch (const Error&) {  // an answer need not be JSON
    return false;
  }
}

}  // namespace

void ClassEvidence::add(const std::string& key, const Json& value, const Exchange& exchange, bool agrees) {
  const std::hash<std::string> hash;
  const size_t answer = hash(exchange.answer);
  ++rows_;
  is_restated_ = is_restated_ && (agrees || restates(exchange, key, value));
  if (answer_of_value_.size() < kMostClasses) {
    decides_answer_ &= answer_of_value_.emplace(class_name(value), answer).first->second == answer;
  } else {
    decides_answer_ = false;
  }
  if (answer_of_prompt_.size() < kPromptsCompared)
    has_rivals_ |= answer_of_prompt_.emplace(hash(exchange.prompt), answer).first->second != answer;
}

bool ClassEvidence::is_class() const {
  const int64_t classes = std::ssize(answer_of_value_);
  return classes > 1 && !has_rivals_ &&
         (is_restated_ || (decides_answer_ && rows_ >= std::max(kFewestRows, 2 * classes)));
}

RowMarks::RowMarks(std::string_view good) : takes_any_(good == "any"), key_(good.substr(0, good.rfind(':'))) {
  if (key_.size() < good.size()) value_ = good.substr(key_.size() + 1);
}

bool RowMarks::is_passed_over(const Json& row) const {
  return !takes_any_ && !key_.empty() && !is_chosen(row);
}

bool RowMarks::is_bad(const Json& row, std::vector<const RowMember*>& spare, const RowFields& fields) {
  if (takes_any_) return false;
  if (!key_.empty()) std::erase_if(spare, [&](const RowMember* member) { return is_key(member->first); });
  bool bad = is_passed_over(row);
  if (bad) reasons_.add(quote(key_));
  const auto note = [&](const std::string& key, const Json& value) {
    const Verdict verdict = judge(key, value, fields);
    if (verdict == Verdict::kBad) reasons_.add(quote(key));
    bad = bad || verdict == Verdict::kBad;
    return verdict != Verdict::kNone;
  };
  std::erase_if(spare, [&](const RowMember* member) {
    const Json spelled = metadata_in_text(*member);
    const Json& object = spelled.is_null() ? member->second : spelled;
    if (!object.is_object()) return note(member->first, object);
    for (const auto& [key, value] : object.get_ref<const Json::object_t&>()) note(key, value);
    return false;
  });
  left_out_ += bad ? 1 : 0;
  return bad;
}

RowMarks::Verdict RowMarks::judge(const std::string& key, const Json& value, const RowFields& fields) {
  const std::string name = mark_name(key);
  if (name == "split" && value.is_string()) {
    const auto& split = value.get_ref<const std::string&>();
    if (const auto found = find_split_name(split))
      (found->split == Split::kTrain ? training_split_ : other_split_) = split;
    split_key_ = key;
    return Verdict::kNone;
  }
  if (is_one_of(name, kWeights)) return Mark(value).is_positive() == false ? Verdict::kBad : Verdict::kNone;
  if (fields.shape() == RowShape::kText) {
    KeyUse ignored;
    return is_one_of(name, kMarksOfDocuments) ? verdict_of(name, value, ignored) : Verdict::kNone;
  }
  const auto has_name = [&](NameList names) { return is_one_of(name, names); };
  const NameList lists[] = {kTrueIfGood, kTrueIfBad, kLabels, kRatings, kRemarks};
  if (std::ranges::none_of(lists, has_name)) return Verdict::kNone;
  constexpr size_t kMostKeys = 100;
  KeyUse& use = uses_[uses_.size() < kMostKeys || uses_.contains(key) ? key : name];
  const Verdict verdict = verdict_of(name, value, use);
  const std::optional<bool> positive = Mark(value).is_positive();
  if (!positive) return verdict;
  const Exchange exchange = fields.exchange();
  use.classes.add(key, value, exchange, yes_or_no(exchange.answer) == positive);
  if (verdict == Verdict::kGood) ++use.good;
  if (verdict != Verdict::kBad) return verdict;
  ++(use.classes.is_restated() ? use.kept_as_class : use.left_out);
  return use.classes.is_restated() ? Verdict::kNone : verdict;
}

RowMarks::Verdict RowMarks::verdict_of(const std::string& name, const Json& value, KeyUse& use) {
  const Mark mark(value);
  const std::optional<bool> positive = is_one_of(name, kRemarks) ? mark.approval : mark.is_positive();
  if (!positive) {
    use.has_other_words |= is_one_of(name, kLabels);
    use.has_content |= is_one_of(name, kRemarks);
    return Verdict::kNone;
  }
  const bool if_good = is_one_of(name, kTrueIfGood) && name != "feedback",
             if_bad = is_one_of(name, kTrueIfBad);
  if (mark.number && (if_good || if_bad)) {
    if (name == "rejected" || name == "chosen") return Verdict::kNone;  // an answer that is a number
    use.has_content |= std::abs(*mark.number) > 1;
    if (std::abs(*mark.number) > 1) return Verdict::kNone;
  }
  if (if_bad) return mark.approval ? Verdict::kNone : *positive ? Verdict::kBad : Verdict::kGood;
  if (!mark.number || if_good) return *positive ? Verdict::kGood : Verdict::kBad;
  if (!use.range) use.range = Range{*mark.number, *mark.number, !is_one_of(name, kLabels)};
  use.range->lowest = std::min(use.range->lowest, *mark.number);
  use.range->highest = std::max(use.range->highest, *mark.number);
  return Verdict::kNone;
}

// Whether rows were left out by what may be content.
bool RowMarks::KeyUse::is_unclear() const {
  return left_out > 0 && (classes.is_class() || has_content || (has_other_words && good == 0));
}

bool RowMarks::is_chosen(const Json& row) const {
  const Json* value = nullptr;
  Json spelled;
  for (const RowMember& member : row.get_ref<const Json::object_t&>()) {
    const auto& [key, outer] = member;
    if (is_key(key)) value = &outer;
    if (value == nullptr) spelled = metadata_in_text(member);
    if (value == nullptr && spelled.contains(key_)) value = &spelled[key_];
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
  for (const auto& [key, use] : uses_) {
    if ((use.kept_as_class > 0 && !use.classes.is_class()) || (key_.empty() && use.is_unclear())) {
      fail(
          "{}: {} may mark answers as bad, or be content; {} trains only the rows with that value, and {} "
          "trains all",
          data, quote(key), flag(key + ":VALUE"), flag("any"));
    }
    if (!use.range || use.classes.is_class()) continue;
    const Range& range = *use.range;
    // The scale of a rating is not known, but its lower half is bad on any.
    const bool has_low = range.is_rating ? range.lowest <= std::max(range.highest / 2, 0.0)
                                         : range.lowest <= 0 && range.highest <= 1;
    if (!has_low || !key_.empty()) continue;
    fail(
        "{}: {} goes from {} to {}, so some answers may be marked as bad; {} trains only the rows with at "
        "least that value, and {} trains all",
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
