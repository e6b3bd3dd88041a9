#pragma once

#include "base/files.h"

namespace temper {

// The running program, with links followed.
Path program_file();

}  // namespace temper
