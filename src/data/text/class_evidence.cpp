#include "data/text/class_evidence.h"

#include <algorithm>

#include "base/error.h"

namespace temper {
namespace {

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

}  // namespace temper
