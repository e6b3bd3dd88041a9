#pragma once

#include "base/files.h"

// A process shows that it is at work by its flock on a file. Unlike a stored process id, a lock cannot go
// stale.
namespace temper::web {

// Whether another process holds the lock. Takes a shared lock for an instant to find out.
bool is_locked(const Path& file);

// Sends SIGTERM to the processes that hold the lock. False if it reached none: they may be another user's, or
// on another machine.
bool terminate_holders(const Path& file);

}  // namespace temper::web
