#pragma once

#include <functional>
#include <memory>

#include "models/language/model_spec.h"
#include "plan/plan.h"

namespace temper {

// Says in a dry run what the device's memory is for.
class MemoryMeter {
 public:
  MemoryMeter(const Backend& backend, MemoryUse& use) : backend_(backend), use_(use) {}

  // Adds to a part what has been allocated since the last call, and `mapped` bytes that are read in place.
  void book(std::string_view part, int64_t mapped = 0);
  int64_t unbooked() const { return backend_.requested_bytes() - booked_; }

 private:
  const Backend& backend_;
  MemoryUse& use_;
  int64_t booked_ = backend_.requested_bytes();
};

// What the planner needs of a model that is not loaded yet.
struct Plannable {
  int64_t layers = 0;
  int64_t lora_rank = 0;
  bool embedding_may_stay_on_host = false;
  bool weights_are_mapped = false;   // as in ModelSpec
  std::optional<DType> stored_type;  // if the projections are stored quantised
  double sparsity = 1;               // the layers' weights over those that a token uses
  bool trains_experts = false;       // which have nearly all of the adapter
  std::function<Plan(const Workload&, int64_t tokens)> plain_plan;
  // Loads the model and sets its task up while the backend only counts, and books all that it allocates.
  std::function<void(const Plan&, MemoryMeter&)> dry_run;
};

// Finds the fastest plan that `options` allow and that fits the device. It measures each candidate by a dry
// run, which reads no weight and takes no memory. If none fits in what is free, it takes the smallest, with a
// warning. If that is too large for the device, the Error names options that would make one fit.
Plan make_plan(Backend& backend, const Plannable& model, const Workload& workload,
               const PlanOptions& options);

// Builds on a decoder what the real work will, such as a Trainer, an Engine or the two, and books its memory.
using SetUp = std::function<void(Decoder&, const Plan&, MemoryMeter&)>;
Plan make_plan(Backend& backend, const ModelSpec& model, const Workload& workload, const PlanOptions& options,
               const SetUp& set_up);

// The bytes of the device that a plan may take.
int64_t room_on(const Backend& backend, const PlanOptions& options);
// The part of room_on() that is free. A plan keeps within it if it can.
int64_t free_room_on(const Backend& backend, const PlanOptions& options);

// Loads the model as planned, with its adapter. The spec's weights are used up. For generation, that
// adapter and the workload's are added in their order.
std::unique_ptr<Decoder> load_model(Backend& backend, const ModelSpec& model, const Plan& plan, Task task,
                                    std::span<const Adapter> adapters = {});

}  // namespace temper
