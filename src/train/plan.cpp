#include "train/plan.h"

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "base/log.h"

namespace temper {
namespace {

// Larger micro-batches are no faster.
constexpr int64_t kEnoughForCpu = 1024;
constexpr int64_t kEnoughForGpu = 16384;
// What is left to the driver, or to the system, of the memory that is free.
constexpr double kHeadroom = 0.05;

std::vector<int64_t> sizes_to_try(const Backend& backend, const Workload& workload,
                                  const PlanOptions& options) {
  if (options.micro_batch_tokens) {
    if (*options.micro_batch_tokens < workload.longest_row) {
      fail(
          "--micro-batch-tokens {} cannot hold the longest row, of {} tokens: raise it or lower --max-length",
          *options.micro_batch_tokens, workload.longest_row);
    }
    return {std::min(*options.micro_batch_tokens, workload.most_tokens)};
  }
  std::vector<int64_t> sizes;
  const int64_t enough = backend.info().id == "cpu" ? kEnoughForCpu : kEnoughForGpu;
  for (int64_t size = std::min(enough, workload.most_tokens); size > workload.longest_row; size /= 2)
    sizes.push_back(size);
  sizes.push_back(workload.longest_row);
  return sizes;
}

}  // namespace

Plan make_plan(Backend& backend, const Workload& workload, const PlanOptions& options,
               const std::function<void(const Plan&)>& work) {
  const auto room = static_cast<int64_t>(static_cast<double>(backend.available_bytes()) * (1 - kHeadroom));
  Plan plan;
  for (const bool recompute : {false, true}) {
    if (options.recompute.value_or(recompute) != recompute) continue;
    for (const int64_t size : sizes_to_try(backend, workload, options)) {
      plan = {size, recompute};
      plan.workspace_bytes = backend.rehearse([&] { work(plan); });
      if (plan.workspace_bytes > room) continue;
      backend.reserve(plan.workspace_bytes);
      return plan;
    }
  }
  fail("a micro-batch of {} tokens needs {} beside the model, but {} has room for {}: lower {}{}",
       plan.micro_batch_tokens, format_bytes(plan.workspace_bytes), backend.info().id, format_bytes(room),
       plan.micro_batch_tokens > workload.longest_row ? "--micro-batch-tokens" : "--max-length",
       plan.recompute ? "" : " or, in training, allow --recompute");
}

}  // namespace temper
