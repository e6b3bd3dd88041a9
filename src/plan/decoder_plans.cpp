// A decoder as the planner sees it.

#include <algorithm>

#include "plan/planner.h"

namespace temper {
namespace {

void give_adapters(Decoder& decoder, const ModelSpec& model, Task task, std::span<const Adapter> others) {
  if (model.adapter) decoder.add_adapter(*model.adapter, task == Task::kTrain);
  for (const Adapter& adapter : others) decoder.add_adapter(adapter);
}

double sparsity_of(const DecoderConfig& config) {
  int64_t all = 0, used = 0;
  for (const Module& module : projections_of(blocks_of(layers_of(config)))) {
    all += module.all_rows() * module.in;
    used += (module.experts > 0 ? config.experts.used : 1) * module.out * module.in;
  }
  return static_cast<double>(all) / static_cast<double>(used);
}

}  // namespace

Plan make_plan(Backend& backend, const ModelSpec& model, const Workload& workload, const PlanOptions& options,
               const SetUp& set_up) {
  Plannable decoder{
      .layers = model.config.layers,
      .embedding_may_stay_on_host = !model.config.tied_embeddings && !backend.maps_weights(),
      .weights_are_mapped = model.weights_are_mapped,
      .stored_type = stored_quantization(model),
      .sparsity = sparsity_of(model.config),
      .trains_experts = workload.task == Task::kTrain && model.adapter && !model.adapter->parameters.empty()};
  const auto make_room_for = [&](const Adapter& adapter) {
    decoder.lora_rank = std::max(decoder.lora_rank, adapter.rank);
    decoder.embedding_may_stay_on_host &= adapter.whole_modules.empty();
  };
  if (model.adapter) make_room_for(*model.adapter);
  std::for_each(workload.adapters.begin(), workload.adapters.end(), make_room_for);
  decoder.plain_plan = [&](const Workload& rows, int64_t tokens) {
    return plain_plan(backend, model.config, rows, tokens);
  };
  decoder.dry_run = [&, task = workload.task](const Plan& plan, MemoryMeter& meter) {
    Decoder loaded(backend, model.config, *model.weights, plan.placement);
    meter.book(MemoryUse::kWeights, loaded.mapped_bytes(model.weights_are_mapped));
    give_adapters(loaded, model, task, workload.adapters);
    meter.book(MemoryUse::kAdapter);
    if (task != Task::kGenerate) loaded.allow_positions(plan.longest_row);
    meter.book(MemoryUse::kRope);
    set_up(loaded, plan, meter);
  };
  Workload work = workload;
  if (!options.share_prefixes || !trees_pay(backend, model.config, work.trees)) work.trees = {};
  return make_plan(backend, decoder, work, options);
}

std::unique_ptr<Decoder> load_model(Backend& backend, const ModelSpec& model, const Plan& plan, Task task,
                                    std::span<const Adapter> adapters) {
  auto loaded = std::make_unique<Decoder>(backend, model.config, *model.weights, plan.placement);
  give_adapters(*loaded, model, task, adapters);
  return loaded;
}

}  // namespace temper
