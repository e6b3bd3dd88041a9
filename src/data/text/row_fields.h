#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "data/files/field_names.h"

// Which key of a row is which field, and what its value stands for. docs/data.md lists the shapes.
namespace temper {

using RowMember = Json::object_t::value_type;

bool is_blank(const Json& value);

// The messages that a value is, or that its text spells in JSON or Python; otherwise null.
Json messages_in(const Json& value, std::string_view field);

// Every text in a member, without the names of roles and with no blanks at its ends.
std::vector<std::string> texts_in(const RowMember& member);
bool all_are_within(const std::vector<std::string>& parts, const std::vector<std::string>& wholes);

// The first few keys, for a message.
std::string keys_of(const Json::object_t& members);

enum class RowShape { kMessages, kText, kShareGpt, kCompletion, kAlpaca };

std::string_view name_of(RowShape shape);

// Throws a UsageError unless one shape has all these fields.
void check_columns(const ColumnMap& columns);

// The text of a row's last answer, and all its other text.
struct Exchange {
  std::string prompt, answer, answer_key;
};

class RowFields {
 public:
  using Member = RowMember;

  // Throws if the row has no shape, or could be read in two ways. The row must outlive the RowFields.
  RowFields(const Json& row, const ColumnMap& columns);

  RowShape shape() const { return shape_; }
  bool is_empty_pair() const;
  Exchange exchange() const;
  ColumnMap keys() const;                    // of the fields that the row has
  bool was_renamed() const;                  // whether a field was found under another name without --columns
  std::vector<const Member*> spare() const;  // the members that are no field, and not blank

  // Throws if a spare member is text that the row needs, and that is not in its fields as well.
  void check_nothing_lost() const;

  const Json& value(std::string_view field) const;  // null if absent
  // A number, a truth value, an object or a list stands for its JSON text, as it would in CSV.
  std::string text(std::string_view field) const;
  std::string optional_text(std::string_view field) const {
    return is_blank(value(field)) ? "" : text(field);
  }
  // Null if absent. Tables hold a list as its text.
  Json list(std::string_view field) const;
  // Checked, and with the row's "enable_thinking" among them.
  Json template_kwargs() const;
  void drop(std::string_view field);

 private:
  const Member* member(std::string_view name) const;  // by plain name; null if absent or null
  bool bind(std::string_view field, const Member* member);
  void bind_first(std::string_view field, NameList names);
  bool is_bound(const Member* member) const;
  void follow_columns();
  void recognise();
  bool recognise_chat(bool may_be_blank);
  bool recognise_pair(bool may_be_blank);
  bool repeats_fields(const Member& member) const;
  [[noreturn]] void refuse_lost(const Member& member) const;
  [[noreturn]] void refuse_unknown() const;

  const Json::object_t& members_;
  const ColumnMap& columns_;
  std::vector<std::string> names_;  // the plain name of each member; empty if it is null
  RowShape shape_ = RowShape::kText;
  std::vector<std::pair<std::string_view, const Member*>> fields_;
};

}  // namespace temper
