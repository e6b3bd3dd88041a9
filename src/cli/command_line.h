#pragma once

namespace temper {

// The `temper` program. Returns its exit status: 0, 1 for a failure, 2 for wrong usage, 130 after an
// interrupt.
int run_command_line(int argc, char** argv);

}  // namespace temper
