#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "base/files.h"
#include "base/json_fwd.h"

// What those who use a run read in its run.json.
namespace temper {

class Weights;

constexpr int kRunFormatVersion = 1;
constexpr const char* kRunRecordFile = "run.json";
constexpr const char* kRunBestFolder = "best";
constexpr const char* kRunCheckpointFile = "checkpoints/last.safetensors";
// Only in a run that started from an adapter with a tokenizer of its own.
constexpr const char* kRunTokenizerFolder = "tokenizer";

// A loss over fewer held-out rows says too little to decide anything.
constexpr int64_t kFewestHeldOutRows = 5;
// Whether the run of this record has that many. Equal rows count once.
bool holds_out_enough(const Json& record);

// Null if the folder is no run's. A record from a newer release is an Error.
Json read_run_record(const Path& folder);

// Whether RUN means RUN/best: its last held-out loss is clearly worse than its lowest, on enough rows.
bool prefers_best(const Path& run);

// RUN for RUN/last, which is only a name. Any other is returned as it is.
Path run_folder_of(const Path& name);

// The folder of the adapter that `name` means: RUN/last is RUN's own, and RUN may be RUN/best. A line says
// so, and another that a run is unfinished. Any other name is returned as it is.
Path adapter_meant_by(const Path& name);

struct OfferedBase {
  std::string name;
  bool is_implied;                 // by the run, and not named by the user
  std::string config_fingerprint;  // empty if it is not to be compared
};

// Makes `weights` check, once all are taken, that they are those on which `run` was trained, if it is a run.
// Others are an Error where the base is implied, and get a warning where it is named.
void expect_base_of(const Path& run, const OfferedBase& offered, std::unique_ptr<Weights>& weights);

}  // namespace temper
