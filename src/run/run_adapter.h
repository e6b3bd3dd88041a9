#pragma once

#include <memory>
#include <string>

#include "base/files.h"

// Which adapter a run's name means, and whether a base is the one that it was trained on.
namespace temper {

class Weights;
struct RunRecord;

// Whether RUN means RUN/best: its last held-out loss is clearly worse than its lowest, on enough rows.
bool prefers_best(const RunRecord& run);

// RUN for RUN/last, which is only a name. Any other name is returned as it is.
Path run_folder_of(const Path& name);

// The folder of the adapter that `name` means: RUN/last is RUN's own, and RUN may be RUN/best. A line says
// so, and another that a run is unfinished. Any other name is returned as it is.
Path adapter_meant_by(const Path& name);

struct OfferedBase {
  std::string name;
  bool is_implied;                 // by the run, and not named by the user
  std::string config_fingerprint;  // empty if it is not to be compared
};

// Makes `weights` check, once all are taken, that they are those on which `run` was trained, unless that is
// null. Other weights are an Error where the base is implied, and get a warning where it is named.
void expect_base_of(const std::shared_ptr<const RunRecord>& run, const OfferedBase& offered,
                    std::unique_ptr<Weights>& weights);

}  // namespace temper
