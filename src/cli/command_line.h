#pragma once

#include <string>
#include <vector>

#include "base/option.h"

namespace temper {

// The `temper` program. Returns its exit status: 0, 1 for a failure, 2 for wrong usage, 130 after an
// interrupt.
int run_command_line(int argc, char** argv);

// Sets the options of one command from its arguments. Wrong ones are a UsageError.
void parse_arguments(OptionTable& table, const std::vector<std::string>& arguments);

}  // namespace temper
