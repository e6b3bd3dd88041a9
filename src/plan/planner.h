#pragma once

#include <functional>
#include <memory>

#include "models/blueprint.h"
#include "plan/plan.h"

namespace temper {

// Sets a task up on a model under a plan, as the real one will be: a Trainer, say.
using SetUp = std::function<void(Decoder&, const Plan&)>;

// Finds the fastest plan that `options` allow and that fits the device. It measures each candidate by a dry
// run of the loading and of `set_up`, which reads no weight and takes no memory. If none fits, the Error
// names options that would make one fit.
Plan make_plan(Backend& backend, const Blueprint& model, const Workload& workload, const PlanOptions& options,
               const SetUp& set_up);

// Loads the model as planned, with its adapter. The blueprint's weights are used up.
std::unique_ptr<Decoder> load_model(Backend& backend, const Blueprint& model, const Plan& plan, Task task);

}  // namespace temper
