#pragma once

#include <functional>
#include <string>
#include <vector>

#include "cli/commands.h"

// `temper --piped COMMAND --json`, which only python/temper runs. It is internal: the two ship together.
//
// Work under way prints {"report": ...} and waits for a line: "go", or any other to stop. The end of the
// input also stops it, so a run whose caller has died is saved.
namespace temper::cli {

// Reports each step's metrics.
int run_piped_train(TrainOptions options);

// The options that these flags give to `temper generate`. Wrong ones are a UsageError.
using GenerateParser = std::function<GenerateOptions(const std::vector<std::string>&)>;

// Loads the model and prints {"device", "context"}. Each line {"prompt", "flags", "stream"} is then answered
// with reports of text, and at last with generate's JSON or with {"error": ...}. The line "sync" is
// answered with {"sync": true}, by which the caller finds its place after it has abandoned a request.
int run_piped_chat(const GenerateOptions& options, const GenerateParser& parse);

}  // namespace temper::cli
