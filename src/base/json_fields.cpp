#include "base/json_fields.h"

#include "base/error.h"
#include "base/json.h"

namespace temper {
namespace {

std::string excerpt(const Json& value) {
  const std::string text = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() > 80 ? text.substr(0, 80) + "..." : text;
}

}  // namespace

const Json* JsonFields::find(const char* key) const {
  const auto found = object_->find(key);
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

void JsonFields::reject(const char* key, std::string_view wanted) const {
  const Json* value = find(key);
  fail("{}: \"{}\" should be {}, but is {}", source_, key, wanted,
       value != nullptr ? excerpt(*value) : "missing");
}

std::optional<JsonFields> JsonFields::object(const char* key) const {
  const Json* value = find(key);
  if (value == nullptr) return std::nullopt;
  if (!value->is_object()) reject(key, "an object");
  return JsonFields(*value, source_);
}

int64_t JsonFields::count(const char* key, std::optional<int64_t> otherwise) const {
  const Json* value = find(key);
  if (value == nullptr && otherwise) return *otherwise;
  if (value == nullptr || !value->is_number_integer() || *value < 1 || *value > (1 << 30)) {
    reject(key, "a whole number from 1 to 2^30");
  }
  return value->get<int64_t>();
}

double JsonFields::positive(const char* key, std::optional<double> otherwise) const {
  const Json* value = find(key);
  if (value == nullptr && otherwise) return *otherwise;
  if (value == nullptr || !value->is_number() || *value <= 0 || *value > 1e30)
    reject(key, "a positive number");
  return value->get<double>();
}

bool JsonFields::flag(const char* key, bool otherwise) const {
  const Json* value = find(key);
  if (value == nullptr) return otherwise;
  if (!value->is_boolean()) reject(key, "true or false");
  return value->get<bool>();
}

std::string JsonFields::text(const char* key, std::optional<std::string> otherwise) const {
  const Json* value = find(key);
  if (value == nullptr && otherwise) return *otherwise;
  if (value == nullptr || !value->is_string()) reject(key, "a string");
  return value->get<std::string>();
}

void JsonFields::require(const char* key, const Json& supported) const {
  const Json* value = find(key);
  if (value == nullptr || *value == supported) return;
  fail("{}: \"{}\": {} is not supported (only {} is)", source_, key, excerpt(*value), excerpt(supported));
}

}  // namespace temper
