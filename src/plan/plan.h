#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "base/option.h"
#include "models/language/decoder.h"

namespace temper {

enum class Task { kTrain, kEvaluate, kGenerate };

// What is to go through the model. For generation, a row is the KV cache.
struct Workload {
  Task task = Task::kTrain;
  int64_t longest_row = 0;
  int64_t shortest_row = 0;
  int64_t most_rows = 0;                       // in a step
  int64_t most_tokens = 0;                     // in a step
  std::string length_option = "--max-length";  // the flag that shortens rows, if there is one
  std::span<const Adapter> adapters;           // for generation: further ones, after the spec's own
  // The steps' rows as prefix trees. The last three are sums over all steps.
  struct Trees {
    int64_t most_tokens = 0;  // in a step; 0 if trees are not to be used
    int64_t row_tokens = 0;
    int64_t saved_tokens = 0;
    double pairs = 0;  // of a query and a key that it sees
  } trees;

  int64_t most_computed_tokens() const { return trees.most_tokens > 0 ? trees.most_tokens : most_tokens; }
};

// A prefix tree gathers its keys, which costs about as much as this share of its rows' tokens.
constexpr double kLeastShared = 0.02;

// What the user has decided.
struct PlanOptions {
  std::optional<int64_t> micro_batch_tokens;
  std::optional<bool> recompute;  // every layer, or none
  std::optional<int64_t> memory_limit;
  std::optional<DType> quantize;
  bool eight_bit_moments = false;
  bool share_prefixes = true;
  std::string precision;  // empty for the default

  bool fp8() const { return precision == "fp8"; }

  void declare_precision(OptionTable& table, Recorded recorded = Recorded::kNo) {
    table.section({"Memory", {}, Recorded::kNo})(
        "precision", precision,
        "Of the frozen products; fp8 is faster on GPUs that have it, and changes the result a little",
        {.choices = {"bf16", "fp8"},
         .usual = "bf16",
         .only_for = ModelKind::kText,
         .recorded = recorded,
         .before = "bf16"});
  }

  // Each task takes the options of the tasks before it: generation, evaluation, training.
  void declare(OptionTable& table, Task task) {
    const auto add = table.section({"Memory", {}, Recorded::kNo});
    add("memory-limit", OptionField(memory_limit).as(OptionType::kBytes),
        "Plan for no more than this on the device, as in 8GiB", {.usual = "what is free"});
    if (task == Task::kGenerate) return;
    add("micro-batch-tokens", micro_batch_tokens, "Tokens in each pass",
        {.range = {2, kMaxTokens}, .usual = "what fits", .only_for = ModelKind::kText});
    add("no-share-prefixes", OptionField::negation(share_prefixes),
        "Compute every row in full, even where rows start alike", {.only_for = ModelKind::kText});
    if (task == Task::kEvaluate) return;
    add("recompute", OptionField::words(recompute, {{"auto", std::nullopt}, {"none", false}, {"full", true}}),
        "Recompute layers in the backward pass, to save memory", {.aliases = {"gradient-checkpointing"}});
    add("optimizer", OptionField::words(eight_bit_moments, {{"adamw", false}, {"adamw8bit", true}}),
        "adamw8bit keeps the moments in a quarter of the memory",
        {.recorded = Recorded::kCompared, .label = "Optimiser"});
  }
};

// Bytes on the device by named part, and on the host.
struct MemoryUse {
  static constexpr const char* kWeights = "weights";
  static constexpr const char* kAdapter = "adapter";  // with its gradients
  static constexpr const char* kRope = "rope";
  static constexpr const char* kOptimizer = "optimizer";
  static constexpr const char* kKvCache = "kv_cache";  // with what sampling needs
  // Activations, their gradients, logits, and weights that are being decoded or streamed.
  static constexpr const char* kWorkspace = "workspace";

  std::vector<std::pair<std::string, int64_t>> parts;
  int64_t host = 0;  // offloaded inputs and streamed layers

  int64_t& operator[](std::string_view part);  // adds the part if it is new
  int64_t of(std::string_view part) const;
  int64_t on_device() const;
};

// How rows go through the model. What the planner chooses changes speed and memory, but the result only by
// rounding.
struct Plan {
  int64_t layers = 0;  // of the model
  Placement placement;
  bool eight_bit_moments = false;
  int64_t micro_batch_tokens = 0;
  int64_t micro_batch_rows = 0;
  // If not 0, a micro-batch may be a prefix tree whose rows have this many tokens, of which
  // `micro_batch_tokens` are computed.
  int64_t path_tokens = 0;
  int64_t longest_row = 0;
  int64_t shortest_row = 0;
  int64_t loss_rows = 0;  // rows whose logits exist at one time
  int64_t recomputed_layers = 0;
  bool offload_inputs = false;  // the recomputed layers' inputs wait on the host
  // Micro-batches, or steps of generation, are recorded and replayed as CUDA graphs are. So that few records
  // serve, tokens and targets are padded to multiples of these steps, unless a step is zero.
  bool replay = false;
  int64_t token_step = 0;
  int64_t target_step = 0;
  MemoryUse memory;
};

// Micro-batches of this size, with nothing done to save memory.
Plan plain_plan(const Backend& backend, const DecoderConfig& config, const Workload& workload,
                int64_t tokens);

// Whether prefix trees would save more than they cost.
bool trees_pay(const Backend& backend, const DecoderConfig& config, const Workload::Trees& trees);

// One line: "micro-batches of up to 2048 tokens in 5.90 GiB; 31 of 32 layers recomputed".
std::string describe(const Plan& plan);
// A line for each part.
std::string describe(const MemoryUse& memory);
Json to_json(const Plan& plan, const Backend& backend);

}  // namespace temper
