#pragma once

#include "base/files.h"

// Temporary files and folders, and the removal of those that a killed process left. A process holds a flock
// on each of its temporaries. Unlike a process id, the lock shows across containers whether its owner lives.
namespace temper {

struct Temporary {
  Path path;       // "TARGET.PID-SERIAL.temper-MACHINE.tmp"
  int descriptor;  // holds the lock until the caller closes it; a file's is open for writing
};

// Creates an empty temporary beside `target`. Errors name `target`.
Temporary make_temporary_file(const Path& target);
Temporary make_temporary_folder(const Path& target);

// Removes the folder's temporaries whose owners are dead. What cannot be removed stays.
void remove_abandoned_temporaries(const Path& folder);

}  // namespace temper
