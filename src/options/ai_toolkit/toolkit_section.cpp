#include "options/ai_toolkit/toolkit_section.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <sstream>

#include "base/files.h"
#include "options/job_file.h"

namespace temper::toolkit {
namespace {

constexpr size_t kMaxListItems = 1000;
constexpr int kMaxMerges = 100;

// "a b=1" as a and b, each with its value.
std::map<std::string, std::string> keys_in(std::string_view words) {
  std::map<std::string, std::string> keys;
  std::istringstream stream{std::string(words)};
  for (std::string word; stream >> word;) {
    const size_t sign = std::min(word.find('='), word.size());
    keys[word.substr(0, sign)] = word.substr(std::min(sign + 1, word.size()));
  }
  return keys;
}

}  // namespace

std::string Value::text() const {
  if (!node_.IsScalar())
    refuse(node_.IsNull() ? "it has no value" : "wanted one value, got a list or a mapping");
  std::string text = node_.Scalar();
  if (text.find('\0') != std::string::npos) refuse("the text has a zero byte");
  for (size_t at = 0, end = 0;
       (at = text.find("${", at)) != text.npos && (end = text.find('}', at)) != text.npos;) {
    const std::string variable = text.substr(at + 2, end - at - 2);
    const auto value = environment(variable.c_str());
    if (!value) refuse(fmt::format("the environment variable {} is not set", variable));
    text.replace(at, end + 1 - at, *value);
    at += value->size();
  }
  const std::string_view mark = "[name]";
  for (size_t at = 0; !job_->name.empty() && (at = text.find(mark, at)) != text.npos; at += job_->name.size())
    text.replace(at, mark.size(), job_->name);
  return text;
}

std::optional<double> Value::number() const {
  std::string digits = text();
  std::erase(digits, '_');  // YAML 1.1 allows 2_000
  return digits.empty() ? std::nullopt : as_number(digits);
}

double Value::real(double low, double high) const {
  const double value = number().value_or(NAN);
  if (!(value >= low && value <= high))
    refuse(fmt::format("wanted a number from {} to {}, got '{}'", low, high, text()));
  return value;
}

int64_t Value::whole(double low, double high) const {
  const double value = number().value_or(NAN);
  if (!(value >= low && value <= high) || value != std::floor(value))
    refuse(fmt::format("wanted a whole number from {} to {}, got '{}'", low, high, text()));
  return static_cast<int64_t>(value);
}

bool Value::flag() const {
  bool value = false;
  if (!YAML::convert<bool>::decode(YAML::Node(text()), value))
    refuse(fmt::format("wanted true or false, got '{}'", text()));
  return value;
}

std::vector<Value> Value::items() const {
  if (!node_.IsSequence()) return {*this};
  if (node_.size() > kMaxListItems)
    refuse(fmt::format("the list is longer than the limit of {}", kMaxListItems));
  std::vector<Value> items;
  for (const auto& item : node_)
    items.emplace_back(*job_, item, path_, item.IsNull() ? place_ : place_of(job_->source, item.Mark()));
  return items;
}

bool Value::is_off() const {
  if (!node_.IsScalar()) return node_.size() == 0;
  bool on = true;
  return text().empty() || number() == 0 || (YAML::convert<bool>::decode(node_, on) && !on);
}

bool Value::equals(const std::string& wanted) const {
  if (wanted.empty()) return is_off();
  if (wanted == "true") return flag();
  return text() == wanted || (number() && number() == part(wanted).number());
}

void Value::note(const std::string& remark) const {
  job_->notes.push_back(fmt::format("{}: {}: {}", place_, path_, printable(remark)));
}

void Value::list_as_not_honoured() const {
  if (std::ranges::count(job_->not_honoured, path_) == 0) job_->not_honoured.push_back(path_);
}

void Value::refuse(const std::string& problem) const {
  refuse_job(place_, path_.empty() ? problem : path_ + ": " + problem);
}

void Value::refuse_unsupported(const std::string& supported) const {
  refuse(fmt::format("{} would change the result, and is not supported: {}",
                     node_.IsScalar() ? "'" + text().substr(0, 40) + "'" : "this", supported));
}

Section::Section(const Value& mapping) : self_(mapping) {
  // Those that `<<` merges in come after a mapping's own keys, and give way to them.
  std::vector<Value> mappings{mapping};
  for (size_t i = 0; i < mappings.size(); ++i) {
    const Value from = mappings[i];
    if (!from.node_.IsMap()) from.refuse("wanted lines of 'key: value'");
    if (mappings.size() > kMaxMerges)
      from.refuse(fmt::format("'<<' merges more than {} mappings", kMaxMerges));
    std::set<std::string> own;
    for (const auto& entry : from.node_) {
      const std::string key = printable(entry.first.Scalar());
      const Value value(*self_.job_, entry.second, self_.path_.empty() ? key : self_.path_ + "." + key,
                        place_of(self_.job_->source, entry.first.Mark()));
      if (!own.insert(key).second) value.refuse("this is given twice");
      if (key == "<<") {
        for (const Value& merged : value.items()) mappings.push_back(merged);
      } else if (entries_.emplace(key, value).second) {
        order_.push_back(key);
      }
    }
  }
}

Section Section::as_top(const Value& mapping) {
  return Section({*mapping.job_, mapping.node_, "", mapping.place_});
}

std::optional<Value> Section::get(const std::string& key, const char* flag) {
  asked_.insert(key);
  const auto found = entries_.find(key);
  if (found == entries_.end() || found->second.node_.IsNull() || self_.job_->flags.contains(flag))
    return std::nullopt;
  return found->second;
}

Value Section::require(const std::string& key) {
  const auto value = get(key);
  if (!value) self_.refuse(fmt::format("'{}' is required", key));
  return *value;
}

Section Section::section(const std::string& key) {
  const std::string path = self_.path_.empty() ? key : self_.path_ + "." + key;
  return Section(get(key).value_or(Value(*self_.job_, YAML::Node(YAML::NodeType::Map), path, self_.place_)));
}

std::string Section::text(const std::string& key, const std::string& absent) {
  const auto value = get(key);
  return value ? value->text() : absent;
}

double Section::real(const std::string& key, double absent, double low, double high) {
  const auto value = get(key);
  return value ? value->real(low, high) : absent;
}

int64_t Section::whole(const std::string& key, int64_t absent, double low, double high) {
  const auto value = get(key);
  return value ? value->whole(low, high) : absent;
}

bool Section::flag(const std::string& key, bool absent) {
  const auto value = get(key);
  return value ? value->flag() : absent;
}

void Section::finish(const OtherKeys& others) {
  const auto harmless = keys_in(others.harmless);
  const auto fixed = keys_in(others.fixed);
  for (const std::string& key : order_) {
    if (asked_.contains(key)) continue;
    const Value& value = entries_.at(key);
    if (harmless.contains(key)) {
      if (!value.node_.IsNull()) value.list_as_not_honoured();
    } else if (const auto found = fixed.find(key); found != fixed.end()) {
      if (!value.node_.IsNull() && !value.equals(found->second))
        value.refuse_unsupported(found->second.empty() ? "leave it out" : "only " + found->second + " is");
    } else {
      std::vector<std::string> known(asked_.begin(), asked_.end());
      for (const auto* keys : {&harmless, &fixed}) {
        for (const auto& [name, unused] : *keys) known.push_back(name);
      }
      refuse_job(value.place_,
                 fmt::format("unknown key '{}'; the nearest is '{}'", value.path_, nearest_name(key, known)));
    }
  }
}

}  // namespace temper::toolkit
