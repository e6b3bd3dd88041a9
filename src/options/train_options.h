#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "checkpoints/adapter.h"
#include "data/files/read_options.h"
#include "options/image_options.h"
#include "options/model_options.h"
#include "ranks/ranks.h"
#include "train/optimizer.h"

namespace temper {

constexpr int64_t kDefaultRank = 16;

// `temper train`. An empty field has a default that depends on the model or the data: settle_options() fills
// in those that depend only on the kind of model.
struct TrainOptions {
  std::string model;
  std::string data;
  std::string output;
  std::string adapter;
  bool overwrite = false;
  bool resume = false;
  bool dry_run = false;

  std::optional<int64_t> save_every;
  double save_seconds = 300;  // unless `save_every` is given
  std::optional<int64_t> eval_every;

  std::optional<int64_t> steps;
  std::optional<int64_t> epochs;  // unless `steps` is given
  std::optional<int64_t> batch_size;
  std::optional<int64_t> max_length;
  bool allow_cut_rows = false;
  ReadOptions read;
  TextOptions text;
  std::string valid;
  bool shuffle = true;
  uint64_t seed = 0;

  std::optional<int64_t> rank;
  std::optional<double> alpha;
  bool rslora = false;
  std::optional<double> dropout;
  std::set<std::string> target_modules;  // empty for all
  bool train_embeddings = false;
  bool allow_untrained_tokens = false;
  std::optional<double> learning_rate;
  std::optional<int64_t> warmup;
  std::string schedule;
  OptimizerOptions optimizer;
  ImageTrainOptions image;

  std::string quantize;
  PlanOptions plan;
  DeviceOptions device;
  Ranks* ranks = &Ranks::alone();

  // No flag sets these: a run that is resumed has them from its record.
  bool from_record = false;
  std::optional<int64_t> piece_length;  // of plain text, where that is not `max_length`
  bool group_equal_rows = true;         // on one side of the split

  std::function<void(const Json&)> on_step;  // gets each line of metrics.jsonl, once it is written

  void declare(OptionTable& table) {
    declare_model_name(table, model);
    table.at("model").help += ", or a JOB.yaml, ours or ai-toolkit's";
    declare_run(table.section({"The run", {}, Recorded::kNo, Shown::kOffPage}));
    declare_steps(table.section({"Training", {}, Recorded::kInherited}));
    optimizer.declare(table);
    declare_lora(table.section({"LoRA"}));
    declare_data(table, data, max_length);
    table.at("data").required = false;  // a job file may give it
    declare_rows(table.section({"Training data", ModelKind::kText, Recorded::kNo}));
    read.declare(table);
    text.declare(table);
    declare_quantize(table, quantize);
    plan.declare(table, Task::kTrain);
    plan.declare_precision(table, Recorded::kInherited);
    device.declare(table);
    image.declare(table);
  }

  void declare_run(const OptionTable::Section& add) {
    add("output", output, "The run folder to write (required, except for a dry run)",
        {.letter = 'o', .placeholder = "RUN", .path = PathRole::kPath, .aliases = {"output-dir"}});
    add("dry-run", dry_run, "Print the plan and its memory, without loading weights");
    add("overwrite", overwrite, "Replace the run that is in that folder, once the new one is done");
    add("resume", resume, "Continue that run from its checkpoint, if it has one");
    add("save-every", save_every, "Steps between checkpoints; 0 for only after an interrupt",
        {.usual = "five minutes' worth", .aliases = {"save-steps"}, .shown = Shown::kMore});
  }

  void declare_steps(const OptionTable::Section& add) {
    add("epochs", epochs, "Passes over the data",
        {.range = {1, 1e6},
         .for_text = "3",
         .excludes = {"steps"},
         .aliases = {"num-train-epochs"},
         .recorded = Recorded::kNo,
         .shown = Shown::kFirst});
    add("steps", steps, "Optimiser steps",
        {.range = {1, kMaxCount},
         .for_images = "2000",
         .usual = "from the epochs",
         .aliases = {"iters"},
         .shown = Shown::kFirst});
    add("lr", learning_rate, "The peak learning rate",
        {.range = {0, 10},
         .for_images = "1e-4",
         .usual = "2e-4, or more for a narrow model",
         .aliases = {"learning-rate"},
         .shown = Shown::kFirst,
         .label = "Learning rate"});
    add("batch-size", batch_size, "Rows or images in each step, over all ranks",
        {.range = {1, kMaxCount},
         .for_images = "1",
         .usual = "from the rows' number and length",
         .aliases = {"gradient-accumulation-steps", "micro-batch-size"}});
    add("warmup", warmup, "Warm-up steps",
        {.for_images = "0", .usual = "a tenth of the steps, up to 100", .aliases = {"warmup-steps"}});
    add("schedule", schedule, "The decay after the warm-up",
        {.choices = {"cosine", "linear", "constant"}, .for_text = "cosine", .for_images = "constant"});
    add("valid", valid, "Held-out rows; 0 for none",
        {.placeholder = "FILE|FRACTION",
         .path = PathRole::kPathOrNumber,
         .accepts = is_path_or_fraction,
         .wanted = "a path, or a fraction of at least 0 and below 1",
         .usual = "0.05, up to 256 rows; none for images",
         .aliases = {"val-set-size"},
         .recorded = Recorded::kNoted,
         .label = "Held-out rows"});
    add("eval-every", eval_every, "Steps between held-out losses; 0 for only at the end",
        {.usual = "up to ten times a run", .aliases = {"eval-steps"}});
    add("no-shuffle", OptionField::negation(shuffle), "Keep the rows in the file's order",
        {.recorded = Recorded::kCompared, .key = "/options/shuffle"});
    add("seed", seed, "For the adapter's first values, the held-out rows, the order and dropout",
        {.range = {0, kMaxSeed}, .recorded = Recorded::kCompared});
  }

  void declare_lora(const OptionTable::Section& add) {
    add("rank", rank, "LoRA's rank",
        {.range = {1, kMaxRank},
         .usual = std::to_string(kDefaultRank),
         .aliases = {"lora-r", "r"},
         .recorded = Recorded::kInherited,
         .shown = Shown::kFirst,
         .label = "LoRA rank"});
    add("alpha", alpha, "LoRA's update is scaled by alpha / rank",
        {.range = {1e-6, 1e6}, .usual = "the rank", .recorded = Recorded::kInherited});
    add("rslora", rslora, "Scale the update by alpha / sqrt(rank) instead", {.label = "rsLoRA"});
    add("dropout", dropout, "Drop this share of LoRA's inputs, as PEFT does",
        {.range = {0, 0.99},
         .usual = "0",
         .aliases = {"lora-dropout"},
         .only_for = ModelKind::kText,
         .before = "0"});
    add("target-modules", target_modules, "The projections to adapt, as in q_proj,v_proj",
        {.usual = "all-linear"});
    add("train-embeddings", train_embeddings, "Also train the embeddings and the head, whole",
        {.aliases = {"modules-to-save"}, .only_for = ModelKind::kText});
    add("adapter", adapter, "Start from this adapter instead of a new one",
        {.placeholder = "DIR", .path = PathRole::kPath, .recorded = Recorded::kNoted, .label = "Start from"});
  }

  void declare_rows(const OptionTable::Section& add) {
    add("allow-cut-rows", allow_cut_rows, "Go on if cutting rows loses over a tenth of the targets");
    add("allow-untrained-tokens", allow_untrained_tokens,
        "Go on if the data has tokens that the model never trained");
  }

  static bool is_path_or_fraction(const std::string& text) {
    const double fraction = as_number(text).value_or(0);
    return fraction >= 0 && fraction < 1;
  }

  // Once the command line has set `table`, which is bound to these options: reads the job file, if MODEL is
  // one, and makes the samples.
  void complete(OptionTable& table);
};

// The options of `temper train`, bound to fields that nothing sets.
const OptionTable& train_option_defaults();

// Refuses the options that are for another kind of model, and fills in this kind's declared defaults.
void settle_options(TrainOptions& options, ModelKind kind);

// The same refusal for any command. `defaults` is the table of a struct that nothing has set.
void refuse_other_kinds(const OptionTable& table, const OptionTable& defaults, ModelKind kind,
                        const std::string& model);

using PlanReport = std::function<void(const Plan&, const Backend&)>;  // gets the plan of a dry run
using DeviceOpener = std::function<std::unique_ptr<Backend>(const DeviceOptions&)>;

// `temper preview`: those of `train`'s options that decide what the model sees.
struct PreviewOptions {
  std::string model;
  std::string data;
  std::optional<int64_t> max_length;
  ReadOptions read;
  TextOptions text;
  ImageTrainOptions image;

  void declare(OptionTable& table) {
    declare_model_name(table, model);
    declare_data(table, data, max_length);
    read.declare(table);
    text.declare(table);
    image.declare_reading(table);
  }
};

}  // namespace temper
