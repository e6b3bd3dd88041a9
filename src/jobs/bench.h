#pragma once

#include "base/stopwatch.h"
#include "options/train_options.h"

namespace temper {

struct BenchOptions {
  ModelOptions model;
  int64_t batch = 1;
  int64_t seq = 512;
  int64_t warmup = 3;
  int64_t steps = 6;
  uint64_t seed = 0;
  bool profile = false;
  Stopwatch since_start;

  void declare(const OptionTable::Section& add, Task task) {
    add("batch", batch, "Sequences", {.range = {1, 65536}});
    add("seq", seq, "Tokens in each sequence, prompt or caption", {.range = {2, kMaxTokens}});
    add("warmup", warmup, "Rounds that are not timed");
    add("steps", steps, "Timed rounds, of which the median counts", {.range = {1, kMaxCount}});
    add("seed", seed, "For the random weights and tokens", {.range = {0, kMaxSeed}});
    add("profile", profile, "Also print each op's time beside the device's limit");
    add("apple-shapes", model.device.apple_shapes,
        "Hold the portable kernels to Apple's block shapes and 32 KB");
    model.declare_base(*add.table, task);
    model.plan.declare_precision(*add.table);
    add.table->at("model").help = "A model, or a config.json, which gets random weights";
    for (const ExportType& mix : gguf_mixes()) add.table->at("quantize").choices.emplace_back(mix.name);
  }
};

struct BenchTrainOptions : BenchOptions {
  int64_t rank = kDefaultRank;
  std::optional<int64_t> resolution;
  bool dry_run = false;

  void declare(OptionTable& table) {
    const auto add = table.section({"Benchmarks"});
    BenchOptions::declare(add, Task::kTrain);
    add("rank", rank, "LoRA's rank", {.range = {1, kMaxRank}});
    add("resolution", resolution, "For an image model, an image's side",
        {.range = {kMinImageSide, kMaxImageSide}, .usual = "1024"});
    add("dry-run", dry_run, "Print the plan and its memory, without loading weights");
  }
};

struct BenchGenerateOptions : BenchOptions {
  int64_t new_tokens = 128;

  void declare(OptionTable& table) {
    const auto add = table.section({"Benchmarks"});
    BenchOptions::declare(add, Task::kGenerate);
    add("max-tokens", new_tokens, "Tokens to time in each answer", {.letter = 'n', .range = {1, kMaxTokens}});
  }
};

// Both time the code that `train`, `generate` and `serve` run, and return the figures that `bench --json`
// prints. A dry run only gives its plan to `report`, and returns null.
Json bench_training(const BenchTrainOptions& options, const PlanReport& report);
Json bench_generation(const BenchGenerateOptions& options);

}  // namespace temper
