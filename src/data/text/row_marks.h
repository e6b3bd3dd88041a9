#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"
#include "data/files/excerpt.h"
#include "data/files/field_names.h"
#include "data/text/class_evidence.h"

namespace temper {

// Keys that mark a row as good or bad, such as "label", "is_correct" and "rating". docs/data.md lists them.
class RowMarks {
 public:
  using Member = std::pair<const std::string, Json>;

  // `good` is from --columns: empty, "any", "KEY" or "KEY:VALUE".
  explicit RowMarks(std::string_view good);

  // Whether the row is to be left out. `spare` has its members that are no fields; those that are understood
  // as marks are removed. A document has no answer to judge, so its label or score describes its subject.
  bool is_bad(const Json& row, std::vector<const Member*>& spare, const RowFields& fields);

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
  bool is_chosen(const Json& row, std::vector<const Member*>& spare) const;

  bool takes_any_ = false;
  std::string key_;
  std::optional<std::string> value_;
  int64_t left_out_ = 0;
  Excerpt reasons_{3};
  std::map<std::string, KeyUse> uses_;
  std::string split_key_, training_split_, other_split_;
};

}  // namespace temper
