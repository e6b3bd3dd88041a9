#include "data/files/json_text.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "base/quote.h"

namespace temper {
namespace {

// Notes what a parsed value does not show: repeated keys, and how fractions were written.
struct SpellingNotes final : Json::json_sax_t {
  std::vector<std::string> repeated;
  std::vector<std::pair<std::string, std::string>> fractions;  // of the outermost object, by key
  std::vector<std::vector<std::string>> open;                  // the keys of each open object or list

  bool start_object(size_t /*size*/) override {
    open.emplace_back();
    return true;
  }
  bool key(std::string& name) override {
    open.back().push_back(name);
    return true;
  }
  bool end_object() override {
    std::vector<std::string>& keys = open.back();
    std::ranges::sort(keys);
    for (size_t i = 1; i < keys.size(); ++i) {
      if (keys[i] == keys[i - 1]) repeated.push_back(keys[i]);
    }
    open.pop_back();
    return true;
  }
  bool number_float(double /*value*/, const std::string& text) override {
    if (open.size() == 1 && !open[0].empty()) fractions.emplace_back(open[0].back(), text);
    return true;
  }
  bool start_array(size_t size) override { return start_object(size); }
  bool end_array() override { return end_object(); }
  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(int64_t /*value*/) override { return true; }
  bool number_unsigned(uint64_t /*value*/) override { return true; }
  bool string(std::string& /*value*/) override { return true; }
  bool binary(Json::binary_t& /*value*/) override { return true; }
  bool parse_error(size_t /*at*/, const std::string& /*token*/, const Json::exception& /*error*/) override {
    return false;
  }
};

}  // namespace

Json parse_loose_json(std::string_view text, std::string_view source, int64_t line,
                      const ColumnMap& columns) {
  static constexpr std::string_view kMessageKeys[] = {"role", "content", "from", "value"};
  SpellingNotes notes;
  std::string rewritten;
  if (!Json::sax_parse(text, &notes)) {
    text = rewritten = strict_json(text);
    notes = {};
    Json::sax_parse(text, &notes);
  }
  Json value = parse_json(text, source, line);
  for (const std::string& key : notes.repeated) {
    if (is_one_of(key, kMessageKeys) || is_field_name(key, columns) || key == "label")
      fail("{}:{}: the key {} is given twice in one object; keep one of the values", source, line,
           quote(key));
  }
  for (auto& [key, spelling] : notes.fractions) {
    if (value[key].is_number_float()) value[key] = std::move(spelling);
  }
  return value;
}

}  // namespace temper
