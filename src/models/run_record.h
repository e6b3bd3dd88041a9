#pragma once

#include <cstdint>

#include "base/files.h"
#include "base/json_fwd.h"

// What those who use a run read in its run.json.
namespace temper {

constexpr int kRunFormatVersion = 1;
constexpr const char* kRunRecordFile = "run.json";

// A loss over fewer held-out rows says too little to decide anything.
constexpr int64_t kFewestHeldOutRows = 5;
// Whether the run of this record has that many. Equal rows count once.
bool holds_out_enough(const Json& record);

// Null if the folder is no run's. A record from a newer release is an Error.
Json read_run_record(const Path& folder);

// Whether RUN means RUN/best: its last held-out loss is clearly worse than its lowest, on enough rows.
bool prefers_best(const Path& run);

// The folder of the adapter that `name` means: RUN/last is RUN's own, and RUN may be RUN/best. A line says
// so, and another that a run is unfinished. Any other name is returned as it is.
Path adapter_meant_by(const Path& name);

}  // namespace temper
