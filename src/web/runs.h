#pragma once

#include <string>

#include "base/json_fwd.h"
#include "web/queue.h"

// What run folders and the queue say of runs, whoever started them.
namespace temper::web {

// The latest first, and whether the search for them was cut short.
Json list_runs(const Workspace& workspace, const JobQueue& queue);

// These give an Error if there is no such run.
Json describe_run(const Workspace& workspace, const JobQueue& queue, const std::string& run);
void check_run_exists(const Workspace& workspace, const JobQueue& queue, const std::string& run);
// The job that continues it, or an Error that says why there is none.
QueuedJob resuming_job(const Workspace& workspace, const JobQueue& queue, const std::string& run);

// Whole lines of its metrics, from where the answer that gave `cursor` ended. If the file has been replaced
// since, as by a resume, they start again and "reset" is true.
Json read_metrics(const Path& folder, const std::string& cursor);

}  // namespace temper::web
