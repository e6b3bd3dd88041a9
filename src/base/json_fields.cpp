#include "base/json_fields.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/json.h"
#include "base/quote.h"

namespace temper {
namespace {

template <class J>
std::string excerpt(const J& value) {
  return shorten(value.dump(-1, ' ', true, J::error_handler_t::replace), 80);
}

template <class J>
bool is_between(const J& value, double low, double high) {
  return value.is_number() && value.template get<double>() >= low && value.template get<double>() <= high;
}

}  // namespace

template <class J>
BasicJsonFields<J>::BasicJsonFields(const Path& file)
    : owned_(std::make_shared<J>(read_json_object<J>(file))), object_(owned_.get()), source_(file) {}

template <class J>
const J* BasicJsonFields<J>::find(const char* key) const {
  const auto found = object_->find(key);
  if (found == object_->end() || found->is_null()) return nullptr;
  if (std::ranges::find(asked_, &*found) == asked_.end()) asked_.push_back(&*found);
  return &*found;
}

template <class J>
std::optional<BasicJsonFields<J>> BasicJsonFields<J>::object(const char* key) const {
  return find(key) != nullptr ? std::optional(section(key)) : std::nullopt;
}

template <class J>
const J& BasicJsonFields<J>::list(const char* key) const {
  static const J empty = J::array();
  const J* value = find(key);
  if (value != nullptr && !value->is_array()) reject(key, "a list");
  return value != nullptr ? *value : empty;
}

template <class J>
std::vector<std::string> BasicJsonFields<J>::texts(const char* key) const {
  const J& items = list(key);
  if (!std::all_of(items.begin(), items.end(), [](const J& item) { return item.is_string(); }))
    reject(key, "a list of strings");
  return items.template get<std::vector<std::string>>();
}

template <class J>
std::optional<std::string> BasicJsonFields<J>::optional_text(const char* key) const {
  return find(key) != nullptr ? std::optional(text(key)) : std::nullopt;
}

template <class J>
std::optional<bool> BasicJsonFields<J>::flag(const char* key) const {
  const J* value = find(key);
  if (value == nullptr) return std::nullopt;
  if (!value->is_boolean()) reject(key, "true or false");
  return value->template get<bool>();
}

template <class J>
std::optional<double> BasicJsonFields<J>::number(const char* key, double low, double high) const {
  const J* value = find(key);
  if (value == nullptr) return std::nullopt;
  if (!is_between(*value, low, high)) reject(key, fmt::format("a number from {} to {}", low, high));
  return value->template get<double>();
}

template <class J>
std::optional<int64_t> BasicJsonFields<J>::whole(const char* key, int64_t low, int64_t high) const {
  const J* value = find(key);
  if (value == nullptr) return std::nullopt;
  const double number = value->is_number() ? value->template get<double>() : NAN;
  if (number != std::floor(number) || number >= 0x1p63 || !is_between(*value, low, high))
    reject(key, fmt::format("a whole number from {} to {}", low, high));
  return value->template get<int64_t>();
}

template <class J>
const J& BasicJsonFields<J>::at(const char* key) const {
  if (const J* value = find(key)) return *value;
  refuse(key, "is missing", Problem::kMissing);
}

template <class J>
BasicJsonFields<J> BasicJsonFields<J>::section(const char* key) const {
  const J* value = find(key);
  if (value == nullptr || !value->is_object()) reject(key, "an object");
  return BasicJsonFields(*value, source_, prefix_ + key + ".");
}

template <class J>
int64_t BasicJsonFields<J>::count(const char* key, std::optional<int64_t> otherwise, int64_t most) const {
  const J* value = find(key);
  if (value == nullptr && otherwise) return *otherwise;
  if (value == nullptr || !value->is_number_integer() || !is_between(*value, 1, 1 << 30))
    reject(key, "a whole number from 1 to 2^30");
  if (*value > most) reject(key, fmt::format("at most {}", most));
  return value->template get<int64_t>();
}

template <class J>
double BasicJsonFields<J>::positive(const char* key, std::optional<double> otherwise) const {
  const J* value = find(key);
  if (value == nullptr && otherwise) return *otherwise;
  if (value == nullptr || !is_between(*value, 0, 1e30) || *value == 0) reject(key, "a positive number");
  return value->template get<double>();
}

template <class J>
std::string BasicJsonFields<J>::text(const char* key, std::optional<std::string> otherwise) const {
  const J* value = find(key);
  if (value == nullptr && otherwise) return *otherwise;
  if (value == nullptr || !value->is_string()) reject(key, "a string");
  return value->template get<std::string>();
}

template <class J>
void BasicJsonFields<J>::require(const char* key, const J& supported) const {
  allow_only(key, std::vector<J>(1, supported));
}

template <class J>
void BasicJsonFields<J>::allow_only(const char* key, const std::vector<J>& supported) const {
  const J* value = find(key);
  if (value == nullptr || std::find(supported.begin(), supported.end(), *value) != supported.end()) return;
  if (supported.empty()) refuse(key, "is not supported", Problem::kUnsupportedKey);
  std::vector<std::string> values(supported.size());
  std::transform(supported.begin(), supported.end(), values.begin(), excerpt<J>);
  refuse(key, fmt::format(": {} is not supported (only {} is)", excerpt(*value), fmt::join(values, " or ")),
         Problem::kUnsupportedValue);
}

template <class J>
std::vector<std::string> BasicJsonFields<J>::unread_keys() const {
  std::vector<std::string> keys;
  for (const auto& [key, value] : object_->template get_ref<const typename J::object_t&>()) {
    if (!value.is_null() && std::ranges::find(asked_, &value) == asked_.end()) keys.push_back(key);
  }
  return keys;
}

template <class J>
void BasicJsonFields<J>::refuse_unknown_keys() const {
  for (const std::string& key : unread_keys())
    refuse(key, "is not a key that Temper knows", Problem::kUnknownKey);
}

template <class J>
void BasicJsonFields<J>::reject(const char* key, std::string_view wanted, const J* value) const {
  if (value == nullptr) value = find(key);
  refuse(key, fmt::format("should be {}, but is {}", wanted, value != nullptr ? excerpt(*value) : "missing"),
         value != nullptr ? Problem::kInvalid : Problem::kMissing);
}

template <class J>
void BasicJsonFields<J>::refuse(std::string_view key, std::string_view reason, Problem problem) const {
  const std::string path = prefix_ + std::string(key);
  throw FieldError(fmt::format("{}{}{}{}{}", source_, source_.empty() ? "" : ": ", quote(path, 120),
                               reason.starts_with(':') ? "" : " ", reason),
                   path, problem);
}

template class BasicJsonFields<Json>;
template class BasicJsonFields<SortedJson>;

}  // namespace temper
