#pragma once

#include <optional>
#include <string>

#include "base/error.h"
#include "base/json_fwd.h"

// How an Error leaves a process: as {"error": {"code", "message"}}.
namespace temper {

const char* code_name(ErrorCode code);

Json error_json(const Error& error);
std::optional<Error> error_in(const Json& message);  // the inverse; nothing for any other message

// For --json: from this call on, a command's failure is also written to standard output.
void report_failure_as_json();
// What a failure writes to standard output: its JSON on a line, or nothing.
std::string failure_output(const Error& error);

}  // namespace temper
