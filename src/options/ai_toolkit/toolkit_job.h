#pragma once

#include <set>
#include <string>
#include <vector>

#include "options/train_options.h"

// ai-toolkit's job files, as docs/ai_toolkit.md describes them.
namespace temper {

bool is_toolkit_job(const std::string& text, const std::string& source);

// Sets what the job decides, with ai-toolkit's defaults for absent keys, and returns what the user must be
// told. `flags` ("--lr", "DATA") are on the command line: the caller applies them afterwards, and the keys
// that they replace are not refused. What is wrong is a UsageError "SOURCE:LINE: ...".
std::vector<std::string> read_toolkit_job(const std::string& text, const std::string& source,
                                          const std::set<std::string>& flags, TrainOptions& options);

}  // namespace temper
