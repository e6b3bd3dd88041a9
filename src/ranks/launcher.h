#pragma once

#include <functional>

#include "ranks/ranks.h"

namespace temper {

// Whether this process is one of several that are to share their work.
bool is_one_of_ranks();

// Runs `work` in each process that mpirun or the like has started, or else in this one alone. Only rank 0
// logs, and only it gives the status or throws, for whichever rank failed: a launcher ends the job as soon as
// one process fails, which would cut its report short.
int run_on_ranks(const std::function<int(Ranks&)>& work);

}  // namespace temper
