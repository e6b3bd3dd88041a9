#pragma once

#include <yaml-cpp/yaml.h>

#include <string>

// What Temper's job files and ai-toolkit's have in common.
namespace temper {

// One YAML or JSON document. What is wrong with it is a UsageError "SOURCE:LINE: ...".
YAML::Node load_job(const std::string& text, const std::string& source);

std::string place_of(const std::string& source, const YAML::Mark& mark);  // "job.yaml:3"

// Keeps a message on one line.
std::string printable(std::string text);

[[noreturn]] void refuse_job(const std::string& place, const std::string& problem);

}  // namespace temper
