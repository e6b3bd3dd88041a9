#pragma once

#include "cli/answers.h"

// `temper --piped COMMAND --json`, which only python/temper runs. It is internal: the two ship together.
//
// Work under way prints {"report": ...} and waits for a line: "go", or any other to stop. The end of the
// input also stops it, so a run whose caller has died is saved.
namespace temper::cli {

// Returns whether the work is to go on.
bool report_to_caller(const Json& value);

// Each line {"prompt", "flags", "stream"} of standard input is answered
// with reports of text, and at last with generate's JSON or with {"error": ...}. The line "sync" is
// answered with {"sync": true}, by which the caller finds its place after it has abandoned a request.
void answer_requests(Engine& engine, const TextCodec& codec, const std::string& model,
                     const SamplingSettings& stated);

}  // namespace temper::cli
