#pragma once

#include <string>

#include "web/queue.h"

namespace temper::web {

// An Error if something outside the folder `name` needs what is in it: a run or an adapter anywhere in the
// workspace, a job that has yet to finish, or the server's own model. `action` ends the message, as in
// "deleted".
void refuse_if_needed(const Workspace& workspace, const JobQueue& queue, const std::string& name,
                      const char* action);

}  // namespace temper::web
