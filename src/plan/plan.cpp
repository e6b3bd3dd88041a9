#include "plan/plan.h"

#include <algorithm>

#include "base/integers.h"
#include "base/json.h"
#include "base/log.h"
#include "quant/type_choices.h"

namespace temper {
namespace {

// Up to this product of tokens and width squared, a layer's kernels take a fast GPU about as long as their
// launches take the host. Above it, replay would gain less than its padding costs.
constexpr int64_t kLaunchBound = int64_t{1024} * 2048 * 2048;
constexpr int64_t kPaddedSizes = 8;
// Gathered keys take memory, and beyond this ratio there is little left to save.
constexpr int64_t kMostPathTokensEach = 16;

}  // namespace

int64_t& MemoryUse::operator[](std::string_view part) {
  for (auto& [name, bytes] : parts) {
    if (name == part) return bytes;
  }
  return parts.emplace_back(part, 0).second;
}

int64_t MemoryUse::of(std::string_view part) const { return MemoryUse(*this)[part]; }

int64_t MemoryUse::on_device() const {
  int64_t total = 0;
  for (const auto& [name, bytes] : parts) total += bytes;
  return total;
}

// A tree cannot use a vendor's attention. On an H100, a token's other work takes as long as ours loses to
// cuDNN on 2 times as many keys as the model is wide, or 8 times with warpgroups. This takes 4 for both.
bool trees_pay(const Backend& backend, const DecoderConfig& config, const Workload::Trees& trees) {
  const double lost = backend.has_attention_library(config.head_size)
                          ? trees.pairs / static_cast<double>(4 * config.width)
                          : 0;
  return trees.most_tokens > 0 && static_cast<double>(trees.saved_tokens) >
                                      lost + kLeastShared * static_cast<double>(trees.row_tokens);
}

Plan plain_plan(const Backend& backend, const DecoderConfig& config, const Workload& workload,
                int64_t tokens) {
  const int64_t path_tokens =
      trees_pay(backend, config, workload.trees)
          ? std::clamp(std::min(ceil_div(tokens * workload.most_tokens, workload.trees.most_tokens) * 5 / 4,
                                workload.most_tokens),
                       tokens, kMostPathTokensEach * tokens)
          : 0;
  Plan plan{.layers = config.layers,
            .micro_batch_tokens = tokens,
            .micro_batch_rows =
                std::max(std::min(std::max(tokens, path_tokens) / workload.shortest_row, workload.most_rows),
                         ceil_div(tokens, workload.longest_row)),
            .path_tokens = path_tokens,
            .longest_row = workload.longest_row,
            .shortest_row = workload.shortest_row,
            // Each chunk reads the head twice, but beyond this many rows that no longer shows.
            .loss_rows = std::min<int64_t>(tokens, backend.info().is_cpu ? 256 : 2048)};
  plan.replay = workload.task == Task::kGenerate && backend.can_replay();
  if (workload.task != Task::kTrain || !backend.can_replay() ||
      tokens > kLaunchBound / config.width / config.width)
    return plan;
  plan.replay = true;
  plan.target_step = round_up(ceil_div(tokens, kPaddedSizes), 16);
  if (workload.shortest_row < workload.longest_row || path_tokens > 0) plan.token_step = plan.target_step;
  return plan;
}

std::string describe(const Plan& plan) {
  std::string text = fmt::format("micro-batches of up to {} tokens in {}", plan.micro_batch_tokens,
                                 format_bytes(plan.memory.on_device()));
  if (plan.path_tokens > 0) text += "; rows share their prefixes";
  if (plan.placement.fp8 != Placement::Fp8::kNever)
    text += plan.placement.fp8_copies > 0 ? "; products in FP8"
                                          : "; products in FP8, for which weights are rounded each time";
  if (plan.placement.quantize)
    text += fmt::format("; {} weights", quantization_name(plan.placement.quantize));
  if (plan.placement.embedding_on_host) text += "; the embedding table stays on the host";
  if (plan.recomputed_layers > 0)
    text += fmt::format("; {} of {} layers are recomputed", plan.recomputed_layers, plan.layers);
  if (plan.offload_inputs) text += "; their inputs wait on the host";
  if (plan.placement.host_expert_layers > 0)
    text += fmt::format("; the experts of {} of {} layers stay on the host",
                        plan.placement.host_expert_layers, plan.layers);
  if (plan.placement.streamed_layers > 0) {
    text += fmt::format("; {} of {} layers are streamed, which is slow", plan.placement.streamed_layers,
                        plan.layers);
  }
  return text;
}

std::string describe(const MemoryUse& memory) {
  auto lines = memory.parts;
  lines.insert(lines.end(), {{"total", memory.on_device()}, {"host", memory.host}});
  std::string text;
  for (const auto& [name, bytes] : lines) text += fmt::format("{:<10} {:>11}\n", name, format_bytes(bytes));
  return text;
}

Json to_json(const Plan& plan, const Backend& backend) {
  const MemoryUse& memory = plan.memory;
  Json bytes = Json::object();
  for (const char* part : {MemoryUse::kWeights, MemoryUse::kAdapter, MemoryUse::kOptimizer, MemoryUse::kRope,
                           MemoryUse::kKvCache})
    bytes[part] = 0;
  for (const auto& [part, count] : memory.parts) bytes[part] = count;
  bytes.update({{"positions", memory.of(MemoryUse::kRope) + memory.of(MemoryUse::kKvCache)},
                {"total", memory.on_device()},
                {"host", memory.host}});
  const int64_t recomputed = plan.recomputed_layers;
  return {{"device", backend.info().id},
          {"device_name", backend.info().name},
          {"activations", name_of(backend.activation_type())},
          {"micro_batch_tokens", plan.micro_batch_tokens},
          {"share_prefixes", plan.path_tokens > 0},
          {"recompute", recomputed == 0             ? "none"
                        : recomputed == plan.layers ? "full"
                                                    : "partial"},
          {"recomputed_layers", recomputed},
          {"parked_inputs", plan.offload_inputs},
          {"embedding_on_host", plan.placement.embedding_on_host},
          {"streamed_layers", plan.placement.streamed_layers},
          {"host_expert_layers", plan.placement.host_expert_layers},
          {"decode_ahead", plan.placement.decode_ahead},
          {"fp8_copies", plan.placement.fp8_copies},
          {"loss_rows", plan.loss_rows},
          {"replay", plan.replay},
          {"workspace_bytes", memory.of(MemoryUse::kWorkspace)},
          {"bytes", bytes}};
}

}  // namespace temper
