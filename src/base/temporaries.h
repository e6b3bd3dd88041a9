#pragma once

#include "base/files.h"

// Files and folders that are being made, and what a killed process leaves of them. A maker holds a flock on
// its own, which the system releases when it dies, and which tells more than a process id does in a
// container.
namespace temper {

struct Temporary {
  Path path;       // "TARGET.PID-SERIAL.temper-MACHINE.tmp"
  int descriptor;  // holds the lock until the caller closes it; a file's is open for writing
};

// A new, empty one beside `target`, which an Error names.
Temporary make_temporary_file(const Path& target);
Temporary make_temporary_folder(const Path& target);

// Removes the folder's temporaries whose makers are dead. What cannot be removed stays.
void remove_abandoned_temporaries(const Path& folder);

}  // namespace temper
