#pragma once

#include "base/files.h"

// A process shows that it is at work by its flock on a file. Unlike a stored process id, that cannot go
// stale.
namespace temper::web {

// It takes a shared lock for an instant.
bool is_locked(const Path& file);

// Sends SIGTERM to the processes that hold the lock. False if it reached none: they may be another user's, or
// on another machine.
bool terminate_holders(const Path& file);

}  // namespace temper::web
