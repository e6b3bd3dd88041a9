#pragma once

#include "options/train_options.h"
#include "run/run_record.h"

// A run's options in its record, by what the table declares of each: see Recorded.
namespace temper {

// run.json, without its plan and result: the versions, the `facts` about model and data, and the options.
// `resolved` has the values that the run has chosen for what was left to a default.
Json new_record(TrainOptions resolved, ModelKind kind, const Json& facts);

// What `record` holds for one of train_option_defaults(). A record that lacks the key has the option's value
// `before`, or else its default.
Json recorded_value(const RunRecord& record, const Option& option);

// For --resume: gives each inherited option that is not given its recorded value, since another release may
// have chosen it, and makes the rows as that run made them.
void take_recorded_options(const RunRecord& record, TrainOptions& options);

// All options of that run but its model and output.
TrainOptions options_of_run(const RunRecord& record);

}  // namespace temper
