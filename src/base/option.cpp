#include "base/option.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "base/error.h"
#include "base/json.h"
#include "base/strings.h"

namespace temper {
namespace {

template <class T>
OptionType option_type_of(const T& /*variable*/) {
  if constexpr (requires(T optional) { optional.value(); }) {
    return option_type_of(typename T::value_type());
  } else {
    return std::is_same_v<T, bool>                       ? OptionType::kSwitch
           : std::is_integral_v<T>                       ? OptionType::kInteger
           : std::is_floating_point_v<T>                 ? OptionType::kNumber
           : std::is_same_v<T, std::set<std::string>>    ? OptionType::kNames
           : std::is_same_v<T, std::vector<std::string>> ? OptionType::kTexts
           : std::is_same_v<T, std::vector<int64_t>>     ? OptionType::kIntegers
                                                         : OptionType::kText;
  }
}

[[noreturn]] void refuse_argument(std::string_view wanted, const std::string& text) {
  throw UsageError(fmt::format("wanted {}, got '{}'", wanted, text));
}

// strtod, unlike CLI11's conversions, takes "1e3" for a whole number and "010" for ten.
Json number_in_range(const Option& option, const std::string& text, bool whole) {
  const auto [low, high] = option.range;
  const double value = text.empty() ? NAN : as_number(text).value_or(NAN);
  if (!(value >= low && value <= high) || (whole && value != std::floor(value)))
    refuse_argument(fmt::format("a {} from {} to {}", whole ? "whole number" : "number", low, high), text);
  return whole ? Json(static_cast<int64_t>(value)) : Json(value);
}

// "6.2GiB", "8 GB" or "512M", in any letter case. A bare letter is binary, as in `free -h`.
int64_t parse_bytes(const std::string& text) {
  char* end = nullptr;
  const double number = std::strtod(text.c_str(), &end);
  const std::string unit = ascii_lower(trim_blanks(end));
  const size_t power = unit.empty() ? std::string::npos : std::string_view("kmgt").find(unit.front());
  const std::string rest = unit.empty() ? "" : unit.substr(1);
  const double bytes = number * std::pow(rest == "b" ? 1000 : 1024, static_cast<double>(power + 1));
  if (power == std::string::npos || !(rest.empty() || rest == "b" || rest == "ib") ||
      !(bytes >= 1 && bytes < 0x1p60))
    refuse_argument("a size such as 8GiB or 500MB", text);
  return static_cast<int64_t>(bytes);
}

// Of "a, b" or "1024x768".
Json parse_items(const Option& option, std::string_view text, char separator) {
  Json items = Json::array();
  if (text.ends_with(',')) text.remove_suffix(1);
  for (const std::string_view part : split(text, separator)) {
    const std::string item(trim_blanks(part));
    const bool is_name = option.field.type == OptionType::kNames;
    if (is_name && item.empty()) throw UsageError("a name is empty");
    items.push_back(is_name ? Json(item) : number_in_range(option, item, true));
  }
  return items;
}

Json parse_argument(const Option& option, const std::string& text) {
  // An unset shell variable must not mean "none".
  if (text.empty() && !option.may_be_empty) throw UsageError("the value is empty");
  if (option.accepts && !option.accepts(text)) refuse_argument(option.wanted, text);
  if (!option.choices.empty() && std::ranges::count(option.choices, text) == 0)
    throw UsageError(fmt::format("{} not in {{{}}}", text, fmt::join(option.choices, ",")));
  switch (option.field.type) {
    case OptionType::kSwitch:
      if (text != "true" && text != "false") refuse_argument("true or false", text);
      return (text == "true") != option.field.is_negation;
    case OptionType::kInteger:
    case OptionType::kNumber:
      return number_in_range(option, text, option.field.type == OptionType::kInteger);
    case OptionType::kNames:
    case OptionType::kIntegers:
      return parse_items(option, text, ',');
    case OptionType::kSize: {
      Json sides = parse_items(option, ascii_lower(text), 'x');
      if (sides.size() > 2) refuse_argument("a size such as 1024x768", text);
      return sides;
    }
    case OptionType::kBytes:
      return parse_bytes(text);
    default:
      return text;
  }
}

}  // namespace

const char* name_of(ModelKind kind) { return kind == ModelKind::kImage ? "image" : "text"; }

std::optional<double> as_number(const std::string& text) {
  char* end = nullptr;
  const double value = std::strtod(text.c_str(), &end);
  return *end == '\0' ? std::optional(value) : std::nullopt;
}

OptionField::OptionField(OptionType type, std::function<void(const Json&)> set, std::function<Json()> get)
    : type(type), set(std::move(set)), get(std::move(get)) {}

template <class T>
  requires(!std::is_same_v<T, OptionField>)
OptionField::OptionField(T& variable) : type(option_type_of(variable)) {
  if constexpr (requires { variable.value(); }) {
    set = [&variable](const Json& value) { variable = value.get<typename T::value_type>(); };
    get = [&variable] { return or_null(variable); };
  } else {
    set = [&variable](const Json& value) { variable = value.get<T>(); };
    get = [&variable] { return Json(variable); };
  }
}

template OptionField::OptionField(bool&);
template OptionField::OptionField(int&);
template OptionField::OptionField(int64_t&);
template OptionField::OptionField(uint64_t&);
template OptionField::OptionField(double&);
template OptionField::OptionField(std::string&);
template OptionField::OptionField(std::optional<int64_t>&);
template OptionField::OptionField(std::optional<double>&);
template OptionField::OptionField(std::optional<std::string>&);
template OptionField::OptionField(std::set<std::string>&);
template OptionField::OptionField(std::vector<std::string>&);
template OptionField::OptionField(std::vector<int64_t>&);

OptionField OptionField::text(const std::function<void(const std::string&)>& set,
                              const std::function<std::string()>& get) {
  return {OptionType::kText, [set](const Json& value) { set(value.get<std::string>()); },
          [get] { return get().empty() ? Json() : Json(get()); }};
}

OptionField OptionField::negation(bool& variable) {
  OptionField field(variable);
  field.is_negation = true;
  return field;
}

OptionField OptionField::as(OptionType other) && {
  type = other;
  return std::move(*this);
}

OptionField OptionField::size(int64_t& width, int64_t& height) {
  return {OptionType::kSize,
          [&](const Json& sides) {
            sides.front().get_to(width);
            sides.back().get_to(height);
          },
          [&] { return Json(fmt::format("{}x{}", width, height)); }};
}

std::string Option::flag() const {
  std::string upper = name;
  for (char& letter : upper) letter = static_cast<char>(std::toupper(letter));
  return positional ? upper : "--" + name;
}

bool Option::has_value() const { return !arguments_for(field.get()).empty(); }

Json Option::parse(const std::vector<std::string>& arguments) const {
  Json values = Json::array();
  for (const std::string& text : arguments) values.push_back(parse_argument(*this, text));
  return field.type == OptionType::kTexts ? values : values.back();
}

void Option::set(const std::vector<std::string>& arguments) {
  field.set(parse(arguments));
  given = arguments;
}

std::vector<std::string> Option::arguments_for(const Json& value) const {
  const bool is_blank = value.is_string() && value.get_ref<const std::string&>().empty();
  if (value.empty() || (is_blank && !may_be_empty)) return {};
  if (value.is_boolean()) return {value != field.is_negation ? "true" : "false"};
  std::vector<std::string> items;
  for (const Json& item : value) {  // anything but a list is its own one item
    items.push_back(item.is_string()         ? item.get<std::string>()
                    : item.is_number_float() ? fmt::to_string(item.get<double>())
                                             : to_text(item));
  }
  return field.type == OptionType::kTexts ? items : std::vector{fmt::to_string(fmt::join(items, ","))};
}

void OptionTable::Section::operator()(const std::string& name, OptionField field, std::string help,
                                      OptionTraits traits) const {
  TEMPER_ASSERT(table->find(name) == nullptr);
  if (!traits.only_for) traits.only_for = only_for;
  if (!traits.recorded) traits.recorded = recorded;
  if (!traits.shown) traits.shown = shown;
  if (traits.choices.empty()) traits.choices = field.words_taken;
  if (traits.key.empty()) {
    traits.key = "/options/" + name;
    std::ranges::replace(traits.key, '-', '_');
  }
  if (traits.label.empty()) {
    traits.label = static_cast<char>(std::toupper(name.front())) + name.substr(1);
    std::ranges::replace(traits.label, '-', ' ');
  }
  table->options_.push_back({std::move(traits), name, heading, std::move(help), std::move(field)});
}

OptionTable::Section OptionTable::section(Section section) {
  section.table = this;
  return section;
}

void OptionTable::declare_needing(const std::string& needed, const std::function<void()>& declare) {
  const size_t first = options_.size();
  declare();
  for (size_t i = first; i < options_.size(); ++i) options_[i].needs = needed;
}

const Option* OptionTable::find(std::string_view name) const {
  const auto found = std::ranges::find(options_, name, &Option::name);
  return found == options_.end() ? nullptr : &*found;
}

Option& OptionTable::at(std::string_view name) {
  TEMPER_ASSERT(find(name) != nullptr);
  return options_[find(name) - options_.data()];
}

std::vector<const Option*> OptionTable::rivals_of(const Option& option) const {
  std::vector<const Option*> rivals;
  for (const Option& other : options_) {
    if (std::ranges::count(option.excludes, other.name) + std::ranges::count(other.excludes, option.name) > 0)
      rivals.push_back(&other);
  }
  return rivals;
}

bool OptionTable::is_decided(const Option& option) const {
  return option.has_value() || std::ranges::any_of(rivals_of(option), &Option::has_value);
}

void OptionTable::take_given(const OptionTable& other) {
  for (const Option& theirs : other) {
    if (find(theirs.name) != nullptr && !theirs.given.empty()) at(theirs.name).set(theirs.given);
  }
}

void OptionTable::finish() {
  for (Option& option : options_) {
    if (!option.given.empty() && !option.needs.empty() && !at(option.needs).has_value())
      throw UsageError(fmt::format("{} needs {}", option.flag(), at(option.needs).flag()));
    const auto value = option.variable.empty() ? std::nullopt : environment(option.variable.c_str());
    try {
      if (value && option.given.empty()) option.set({*value});
    } catch (const UsageError& error) {
      throw UsageError(fmt::format("{}: {}", option.variable, error.what()));
    }
  }
}

}  // namespace temper
