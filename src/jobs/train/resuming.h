#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "checkpoints/fingerprint.h"
#include "options/train_options.h"
#include "run/run_state.h"

// Whether a command continues the run that it says it does, and whether it can do so bit for bit.
namespace temper {

// How run record `now` differs from `stored` in what decides the result, as phrases for the user. Files are
// known by their contents, so they may have moved. What either record lacks is not compared.
std::vector<std::string> changes_between(const Json& stored, const Json& now);

// The first release read some rows into other tokens. If `saved` is its checkpoint, of files that have not
// been written since, this makes it forget what depended on its tokens: their fingerprints, the plan and
// held-out losses.
void accept_new_reading(RunState& saved, const Json& now, const Path& checkpoint);

// The same as changes_between(), for this rank's record.
std::vector<std::string> differences_from_rank_0(const Json& theirs, const Json& own);

// A plan, and all else that decides how a step rounds.
Json execution_of(const Plan& plan, const Backend& backend, const TrainOptions& options);

// The plan in `execution`, if it can be followed here. If not, a warning says why. `wanted` is what the user
// asks for now, and `most_tokens` the largest step.
std::optional<Plan> reusable_plan(const Json& execution, const Backend& backend, const TrainOptions& wanted,
                                  int64_t layers, int64_t most_tokens);

}  // namespace temper
