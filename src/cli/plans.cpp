#include <fmt/format.h>

#include "base/json.h"
#include "cli/commands.h"
#include "jobs/tune.h"

namespace temper::cli {

PlanOptions plan_options(const ModelOptions& options, const ModelSource& source, const ModelSpec& model) {
  PlanOptions plan = options.plan;
  plan.quantize = resolve_quantization(options.quantize, source, model);
  return plan;
}

void print_plan(const Plan& plan, const Backend& backend, bool json) {
  if (json) return print_json(to_json(plan, backend));
  print(fmt::format("On {}: {}\n{}", backend.info().id, describe(plan), describe(plan.memory)));
}

}  // namespace temper::cli
