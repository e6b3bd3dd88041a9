#pragma once

#include <CLI/CLI.hpp>
#include <map>
#include <set>

#include "base/error.h"
#include "base/files.h"
#include "options/job_file.h"

namespace temper::cli {

// Gives a job file's settings to those options of a parsed command that its arguments left alone. Every
// option is a key, and one whose type name has FILE, DIR or RUN in it is a path.
class JobReader {
 public:
  JobReader(CLI::App& command, Path file) : file_(std::move(file)) {
    for (CLI::Option* option : command.get_options()) {
      if (option != command.get_help_ptr())
        options_[CLI::detail::to_lower(option->get_single_name())] = option;
    }
    // Not Option::count(), which counts the environment too.
    given_.insert(command.parse_order().begin(), command.parse_order().end());
    given_.erase(options_.at("model"));  // it named the file
  }

  void read(const std::string& text) {
    for (const JobSetting& setting : parse_job(text, file_.string())) {
      try {
        apply(setting);
      } catch (const CLI::ParseError& error) {
        const std::string_view message = error.what();  // "--lr: wanted..."
        refuse(setting, message.substr(message.starts_with("--") ? message.find(' ') + 1 : 0));
      }
    }
    for (const char* key : {"model", "data"}) {
      if (!given_.contains(options_.at(key)) && !seen_.contains(options_.at(key)))
        throw UsageError(fmt::format("{}: '{}' is required", file_.string(), key));
    }
  }

 private:
  [[noreturn]] static void refuse(const JobSetting& setting, std::string_view problem) {
    throw UsageError(fmt::format("{}: {}: {}", setting.place, setting.written, problem));
  }

  // `shuffle: false` is --no-shuffle.
  CLI::Option* option_for(const JobSetting& setting) const {
    for (const std::string& key : {setting.key, "no-" + setting.key}) {
      if (options_.contains(key)) return options_.at(key);
    }
    std::vector<std::string> keys;
    keys.reserve(options_.size());
    for (const auto& [key, option] : options_) keys.push_back(key.substr(key.starts_with("no-") ? 3 : 0));
    throw UsageError(fmt::format("{}: unknown key '{}'; the nearest is '{}'", setting.place, setting.written,
                                 nearest_key(setting.key, keys)));
  }

  void apply(const JobSetting& setting) {
    CLI::Option* option = option_for(setting);
    if (!seen_.insert(option).second) refuse(setting, "this is given twice");
    bool overridden = given_.contains(option);
    for (CLI::Option* rival : option->get_excludes()) {
      if (seen_.contains(rival))
        refuse(setting, fmt::format("cannot go with '{}'", rival->get_single_name()));
      overridden |= given_.contains(rival);
    }
    if (overridden) return;
    std::string value = setting.value;
    if (option->get_expected_max() == 0) {
      if (is_true(setting) != options_.contains(setting.key)) return;
      value = option->get_flag_value(option->get_single_name(), "");
    } else if (value.empty()) {
      refuse(setting, "the value is empty");
    } else if (is_path(*option, value)) {
      value = beside_file(value).string();
    }
    option->clear();
    const bool repeatable = option->get_expected_max() > 0 &&
                            option->get_multi_option_policy() == CLI::MultiOptionPolicy::TakeAll;
    option->add_result(repeatable && !setting.items.empty() ? setting.items : std::vector{value})
        ->run_callback();
  }

  static bool is_true(const JobSetting& setting) {
    const std::string word = CLI::detail::to_lower(setting.value);
    if (word == "true" || word == "yes" || word == "on") return true;
    if (word == "false" || word == "no" || word == "off") return false;
    refuse(setting, fmt::format("wanted true or false, got '{}'", setting.value));
  }

  bool is_path(const CLI::Option& option, const std::string& value) const {
    std::error_code ignored;
    // Otherwise it is a Hugging Face id. A folder of that name where the command runs must not stand in for
    // it.
    if (&option == options_.at("model") || &option == options_.at("helper-adapter")) {
      return value.starts_with('.') || value.starts_with('~') || std::filesystem::exists(value, ignored) ||
             std::filesystem::exists(beside_file(value), ignored);
    }
    const std::string type = option.get_type_name();
    const auto has = [&](const char* word) { return type.find(word) != std::string::npos; };
    if (double number = 0; has("FRACTION") && CLI::detail::lexical_cast(value, number)) return false;
    return &option == options_.at("data") || has("FILE") || has("DIR") || has("RUN");
  }

  Path beside_file(const std::string& path) const {
    const auto home = environment("HOME");
    if (home && path.starts_with("~/")) return Path(*home) / path.substr(2);
    return file_.parent_path() / path;
  }

  Path file_;
  std::map<std::string, CLI::Option*> options_;
  std::set<const CLI::Option*> given_;  // as arguments
  std::set<const CLI::Option*> seen_;   // in the file
};

}  // namespace temper::cli
