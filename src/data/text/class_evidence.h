#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "data/text/row_fields.h"

namespace temper {

// Whether a key such as "label" holds the class that a row's answer names, and so no verdict on that answer.
class ClassEvidence {
 public:
  // `agrees` says that the answer and the value are both "yes" or both "no", in any spelling.
  void add(const std::string& key, const Json& value, const Exchange& exchange, bool agrees);

  // Every answer so far says what the key's value says.
  bool is_restated() const { return is_restated_ && !has_rivals_; }
  // is_restated(), or enough rows show that the value decides the answer.
  bool is_class() const;

 private:
  int64_t rows_ = 0;
  bool is_restated_ = true, decides_answer_ = true;
  bool has_rivals_ = false;                        // a prompt has two answers, as in preference data
  std::map<std::string, size_t> answer_of_value_;  // answers and prompts are hashes
  std::map<size_t, size_t> answer_of_prompt_;
};

}  // namespace temper
