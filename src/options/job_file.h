#pragma once

#include <string>
#include <vector>

#include "base/files.h"

// YAML job files: `temper train`'s options as keys and values. Which keys exist is for the command line to
// say.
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

// The one of `keys` that `key` most likely stands for.
std::string nearest_key(const std::string& key, const std::vector<std::string>& keys);
// The same by spelling alone.
std::string nearest_name(const std::string& key, const std::vector<std::string>& keys);

}  // namespace temper
