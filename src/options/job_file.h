#pragma once

#include <string>
#include <vector>

#include "base/files.h"
#include "base/option.h"

// Job files: `temper train`'s options as the keys and values of a YAML or JSON file.
namespace temper {

struct JobSetting {
  std::string key;                 // as a flag would have it, without its dashes: "batch-size"
  std::string written;             // "batch_size"
  std::string value;               // a list is "a,b", and a mapping "a=x,b=y"
  std::string place;               // "job.yaml:3"
  std::vector<std::string> items;  // of a list, apart
};

bool is_job_file(const Path& path);  // by its name

// In the file's order. What is wrong with the text is a UsageError "FILE:LINE: ...".
std::vector<JobSetting> parse_job(const std::string& text, const std::string& source);

// Sets the options that the command line has not, from the `text` of `file`, which its MODEL named.
void take_job(OptionTable& table, const std::string& text, const Path& file);

// The one of `keys` that is spelled most like `key`.
std::string nearest_name(const std::string& key, const std::vector<std::string>& keys);

}  // namespace temper
