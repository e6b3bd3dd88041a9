#include "options/job_file.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "options/job_yaml.h"

namespace temper {
namespace {

// What other trainers call our options, where spelling would not lead there.
const std::map<std::string, std::string> kOtherNames{{"base-model", "model"},
                                                     {"model-name-or-path", "model"},
                                                     {"dataset", "data"},
                                                     {"output-dir", "output"},
                                                     {"learning-rate", "lr"},
                                                     {"lora-r", "rank"},
                                                     {"r", "rank"},
                                                     {"modules-to-save", "train-embeddings"},
                                                     {"lora-dropout", "dropout"},
                                                     {"iters", "steps"},
                                                     {"save-steps", "save-every"},
                                                     {"eval-steps", "eval-every"},
                                                     {"sequence-len", "max-length"},
                                                     {"warmup-steps", "warmup"},
                                                     {"num-train-epochs", "epochs"},
                                                     {"gradient-accumulation-steps", "batch-size"},
                                                     {"micro-batch-size", "batch-size"},
                                                     {"gradient-checkpointing", "recompute"},
                                                     {"load-in-4bit", "quantize"},
                                                     {"load-in-8bit", "quantize"},
                                                     {"val-set-size", "valid"}};

std::string as_flag(std::string name) {
  for (char& c : name) c = c == '_' ? '-' : static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return name;
}

std::string text_of_setting(const YAML::Node& value, const JobSetting& setting) {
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

std::vector<JobSetting> settings_in(const YAML::Node& job, const std::string& source) {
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

}  // namespace

bool is_job_file(const Path& path) {
  const std::string extension = as_flag(path.extension().string());
  std::error_code ignored;
  return (extension == ".yaml" || extension == ".yml" || extension == ".json") &&
         !std::filesystem::is_directory(path, ignored);
}

std::vector<JobSetting> parse_job(const std::string& text, const std::string& source) {
  return settings_in(load_job(text, source), source);
}

std::string nearest_key(const std::string& key, const std::vector<std::string>& keys) {
  const auto other = kOtherNames.find(key);
  return other != kOtherNames.end() ? other->second : nearest_name(key, keys);
}

std::string nearest_name(const std::string& key, const std::vector<std::string>& keys) {
  const auto distance = [&](const std::string& known) {
    return static_cast<double>(edits_between(key, known)) / static_cast<double>(key.size() + known.size());
  };
  return *std::min_element(keys.begin(), keys.end(), [&](const std::string& a, const std::string& b) {
    return distance(a) < distance(b);
  });
}

}  // namespace temper
