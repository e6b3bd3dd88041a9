#include "options/job_file.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/strings.h"
#include "options/job_yaml.h"

namespace temper {
namespace {

std::string as_flag(std::string name) {
  for (char& c : name) c = c == '_' ? '-' : static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return name;
}

// Aliases can make a small file hold any number of values.
constexpr int kMaxJsonValues = 1000;

// A scalar without quotes is a truth value or a number if it reads as one.
Json json_of_setting(const YAML::Node& value, const JobSetting& setting, int& count) {
  if (++count > kMaxJsonValues)
    refuse_job(setting.place, fmt::format("'{}' has more than {} values", setting.written, kMaxJsonValues));
  if (value.IsNull()) return nullptr;
  if (value.IsScalar()) {
    const std::string word = ascii_lower(value.Scalar());
    Json plain = Json::parse(word, nullptr, false);
    return value.Tag() == "?" && (plain.is_boolean() || plain.is_number()) ? plain : Json(value.Scalar());
  }
  Json json = value.IsMap() ? Json::object() : Json::array();
  for (const auto& item : value) {
    if (value.IsMap()) {
      json[item.first.Scalar()] = json_of_setting(item.second, setting, count);
    } else {
      json.push_back(json_of_setting(item, setting, count));
    }
  }
  return json;
}

std::string text_of_setting(const YAML::Node& value, const JobSetting& setting) {
  if (int count = 0; setting.key == "chat-template-kwargs" && value.IsMap())
    return to_text(json_of_setting(value, setting, count));
  const auto scalar = [&](const YAML::Node& node) {
    if (node.IsNull()) refuse_job(setting.place, fmt::format("'{}' has no value", setting.written));
    if (!node.IsScalar())
      refuse_job(setting.place, fmt::format("'{}' is nested too deeply", setting.written));
    if (node.Scalar().find_first_of(std::string_view("\n\0", 2)) != std::string::npos)
      refuse_job(setting.place, fmt::format("'{}' must be one line of text", setting.written));
    return node.Scalar();
  };
  if (!value.IsSequence() && !value.IsMap()) return scalar(value);
  std::vector<std::string> items;
  for (const auto& item : value)
    items.push_back(value.IsMap() ? scalar(item.first) + "=" + scalar(item.second) : scalar(item));
  return fmt::to_string(fmt::join(items, ","));
}

// Insertions and deletions, which suits abbreviations and swapped letters better than substitutions do.
size_t edits_between(const std::string& a, const std::string& b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j)
      diagonal = std::exchange(row[j], letter == b[j - 1] ? diagonal : std::min(row[j], row[j - 1]) + 1);
  }
  return row.back();
}

// Gives a job file's settings to the options that the command line left alone.
class JobReader {
 public:
  JobReader(OptionTable& table, Path file) : table_(table), file_(std::move(file)) {}

  void take(const JobSetting& setting) {
    Option& option = option_for(setting);
    if (!seen_.insert(&option).second) refuse(setting, "this is given twice");
    bool overridden = !option.given.empty();
    for (const Option* rival : table_.rivals_of(option)) {
      if (seen_.contains(rival)) refuse(setting, fmt::format("cannot go with '{}'", rival->name));
      overridden |= !rival->given.empty();
    }
    if (overridden) return;
    std::vector<std::string> arguments{setting.value};
    if (option.field.type == OptionType::kSwitch) {
      if (is_true(setting) != (option.name == setting.key)) return;
      arguments = {"true"};
    } else if (setting.value.empty()) {
      refuse(setting, "the value is empty");
    } else if (is_path(option, setting.value)) {
      arguments = {beside_file(setting.value).string()};
    } else if (option.field.type == OptionType::kTexts && !setting.items.empty()) {
      arguments = setting.items;
    }
    try {
      option.set(arguments);
    } catch (const UsageError& error) {
      refuse(setting, error.what());
    }
  }

 private:
  [[noreturn]] static void refuse(const JobSetting& setting, std::string_view problem) {
    throw UsageError(fmt::format("{}: {}: {}", setting.place, setting.written, problem));
  }

  // `shuffle: false` is --no-shuffle.
  Option& option_for(const JobSetting& setting) const {
    for (const std::string& name : {setting.key, "no-" + setting.key}) {
      if (table_.find(name) != nullptr) return table_.at(name);
    }
    std::set<std::string> keys;
    for (const Option& option : table_) {
      if (std::ranges::count(option.aliases, setting.key) > 0) {
        keys = {option.name};
        break;
      }
      keys.insert(option.name.substr(option.field.is_negation ? 3 : 0));
    }
    throw UsageError(fmt::format("{}: unknown key '{}'; the nearest is '{}'", setting.place, setting.written,
                                 nearest_name(setting.key, {keys.begin(), keys.end()})));
  }

  static bool is_true(const JobSetting& setting) {
    const std::string word = as_flag(setting.value);
    if (word == "true" || word == "yes" || word == "on") return true;
    if (word == "false" || word == "no" || word == "off") return false;
    refuse(setting, fmt::format("wanted true or false, got '{}'", setting.value));
  }

  bool is_path(const Option& option, const std::string& value) const {
    if (option.path == PathRole::kPathOrNumber) return !as_number(value);
    if (option.path != PathRole::kPathOrId) return option.path == PathRole::kPath;
    // A folder where the command runs must not stand in for the Hugging Face id of the same name.
    return value.starts_with('.') || value.starts_with('~') || path_exists(value) ||
           path_exists(beside_file(value));
  }

  Path beside_file(const std::string& path) const {
    const auto home = environment("HOME");
    if (home && path.starts_with("~/")) return Path(*home) / path.substr(2);
    return file_.parent_path() / path;
  }

  OptionTable& table_;
  Path file_;
  std::set<const Option*> seen_;  // in the file
};

}  // namespace

void take_job(OptionTable& table, const std::string& text, const Path& file) {
  table.at("model").given.clear();  // it named the file
  JobReader reader(table, file);
  for (const JobSetting& setting : parse_job(text, file.string())) reader.take(setting);
  for (const Option& option : table) {
    if (option.positional && option.given.empty())
      throw UsageError(fmt::format("{}: '{}' is required", file, option.name));
  }
}

bool is_job_file(const Path& path) {
  const std::string extension = as_flag(path.extension().string());
  return (extension == ".yaml" || extension == ".yml" || extension == ".json") && !is_folder(path);
}

std::vector<JobSetting> parse_job(const std::string& text, const std::string& source) {
  const YAML::Node job = load_job(text, source);
  if (!job.IsMap()) refuse_job(place_of(source, job.Mark()), "wanted lines of 'key: value'");
  std::vector<JobSetting> settings;
  for (const auto& entry : job) {
    const std::string written = printable(entry.first.Scalar());
    JobSetting setting{as_flag(written), written, "", place_of(source, entry.first.Mark()), {}};
    for (const JobSetting& earlier : settings) {
      if (earlier.key == setting.key)
        refuse_job(setting.place, fmt::format("'{}' is given twice (also at {})", written, earlier.place));
    }
    setting.value = text_of_setting(entry.second, setting);
    if (entry.second.IsSequence()) {
      for (const auto& item : entry.second) setting.items.push_back(item.Scalar());
    }
    settings.push_back(std::move(setting));
  }
  return settings;
}

std::string nearest_name(const std::string& key, const std::vector<std::string>& keys) {
  const auto distance = [&](const std::string& known) {
    return static_cast<double>(edits_between(key, known)) / static_cast<double>(key.size() + known.size());
  };
  return std::ranges::min(keys, {}, distance);
}

}  // namespace temper
