#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/files/excerpt.h"
#include "data/files/field_names.h"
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

// Keys that mark a row as good or bad, such as "label", "is_correct" and "rating". docs/data.md lists them.
class RowMarks {
 public:
  // `good` is from --columns: empty, "any", "KEY" or "KEY:VALUE".
  explicit RowMarks(std::string_view good);

  // Whether good=KEY leaves the row out, which no other row has a say in.
  bool is_passed_over(const Json& row) const;

  // Whether the row is to be left out. `spare` has its members that are no fields; those that are understood
  // as marks are removed. A document has no answer to judge, so its label or score describes its subject.
  bool is_bad(const Json& row, std::vector<const RowMember*>& spare, const RowFields& fields);

  // Says how many of `rows` were left out. Fails if that is all, or if some rows may be bad but the key's
  // meaning is not known. `columns` is for the hint.
  void finish(std::string_view data, int64_t rows, const ColumnMap& columns) const;

 private:
  enum class Verdict { kNone, kGood, kBad };
  struct Range {
    double lowest, highest;
    bool is_rating;
  };

  // What the rows have shown of a key that may be a mark.
  struct KeyUse {
    ClassEvidence classes;
    std::optional<Range> range;  // of its numbers that may be marks
    int64_t good = 0, left_out = 0;
    int64_t kept_as_class = 0;  // rows that would be bad if it were a mark
    bool has_other_words = false;
    bool has_content = false;  // a count, or another word under a key such as "type"

    bool is_unclear() const;
  };

  Verdict judge(const std::string& key, const Json& value, const RowFields& fields);
  static Verdict verdict_of(const std::string& name, const Json& value, KeyUse& use);
  bool is_key(std::string_view key) const { return plain_name(key) == plain_name(key_); }
  bool is_chosen(const Json& row) const;

  bool takes_any_ = false;
  std::string key_;
  std::optional<std::string> value_;
  int64_t left_out_ = 0;
  Excerpt reasons_{3};
  std::map<std::string, KeyUse> uses_;
  std::string split_key_, training_split_, other_split_;
};

}  // namespace temper
