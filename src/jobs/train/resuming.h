#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "checkpoints/fingerprint.h"
#include "options/train_options.h"
#include "run/run_record.h"
#include "run/run_state.h"

// Whether a command continues the run that it says it does, and whether it can do so bit for bit.
namespace temper {

// How the record `now` differs from `before` in what decides the result, as phrases for the user. Files are
// known by their contents, so they may have moved. With `of_ranks`, `before` is rank 0's and `now` this
// rank's.
std::vector<std::string> changes_between(const RunRecord& before, const RunRecord& now,
                                         bool of_ranks = false);

// The first release read some rows into other tokens. If `saved` is its checkpoint, with the record `stored`,
// of files that have not been written since, this drops what depended on those tokens: their fingerprints,
// the plan and the held-out losses.
void accept_new_reading(RunState& saved, RunRecord& stored, const RunRecord& now, const Path& checkpoint);

// A plan, and all else that decides how a step rounds.
Json execution_of(const Plan& plan, const Backend& backend, const TrainOptions& options);

// The plan in `execution`, if it can be followed here. If not, a warning says why. `wanted` is what the user
// asks for now, and `most_tokens` the largest step.
std::optional<Plan> reusable_plan(const Json& execution, const Backend& backend, const TrainOptions& wanted,
                                  int64_t layers, int64_t most_tokens);

}  // namespace temper
