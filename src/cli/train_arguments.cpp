#include "cli/train_arguments.h"

#include "base/integers.h"
#include "base/log.h"
#include "cli/image_arguments.h"
#include "cli/job_reader.h"
#include "options/ai_toolkit/toolkit_job.h"

namespace temper::cli {
namespace {

constexpr int64_t kMaxJobBytes = 256 * kKiB;

// The job sets the options, and then each argument sets its own again.
void take_toolkit_job(CLI::App& command, const std::string& text, const std::string& source,
                      TrainOptions& options) {
  std::set<std::string> flags;
  for (const CLI::Option* option : command.parse_order()) flags.insert(option->get_name());
  for (const std::string& note : read_toolkit_job(text, source, flags, options)) warn("{}", note);
  if (flags.contains("--epochs")) options.steps.reset();
  for (CLI::Option* option : command.parse_order()) {
    if (option != command.get_option("MODEL")) option->run_callback();
  }
}

}  // namespace

void add_train(CLI::App* app, TrainOptions& o) {
  add_model_name(app, o.model);
  add_data(app, o.data, o.max_length);
  app->add_flag("--allow-cut-rows", o.allow_cut_rows,
                "Go on if cutting rows loses over a tenth of the targets");
  add_reading(app, o.read);
  add_text(app, o.text);
  app->add_option("-o,--output", o.output, "The run folder to write (required, except for a dry run)")
      ->check(not_empty)
      ->type_name("RUN");
  app->get_option("MODEL")->description(
      "A Hugging Face id, a model's folder, a run folder, or a JOB.yaml, ours or ai-toolkit's");
  app->get_option("DATA")->required(false);  // a job file may give it
  add_dry_run(app, o.dry_run);
  app->add_flag("--overwrite", o.overwrite, "Replace the run that is in that folder");
  app->add_flag("--resume", o.resume, "Continue that run from its checkpoint, if it has one");
  add_count(app, "--save-every", o.save_every, 0, kMaxCount,
            "Steps between checkpoints (default: five minutes' worth; 0 for only after an interrupt)");
  app->add_option("--adapter", o.adapter, "Start from this adapter instead of a new one")
      ->check(not_empty)
      ->type_name("DIR");
  CLI::Option* steps =
      add_count(app, "--steps", o.steps, 1, kMaxCount, "Optimiser steps (default for images: 2000)");
  add_count(app, "--epochs", o.epochs, 1, 1e6, "Passes over the data (default for text: 3)")->excludes(steps);
  add_count(app, "--batch-size", o.batch_size, 1, kMaxCount,
            "Rows in each step (default: from the rows' number and length; for images, 1)");
  app->add_option("--valid", o.valid,
                  "Held-out rows (default: 0.05, up to 256 rows; 0 for none, as for images)")
      ->check(not_empty)
      ->check([](const std::string& text) {
        double fraction = 0;
        const bool is_file = !CLI::detail::lexical_cast(text, fraction);
        return is_file || (fraction >= 0 && fraction < 1) ? "" : "a fraction must be at least 0 and below 1";
      })
      ->type_name("FILE|FRACTION");
  add_count(app, "--eval-every", o.eval_every, 0, kMaxCount,
            "Steps between held-out losses (default: up to ten times a run; 0 for only at the end)");
  app->add_flag("!--no-shuffle", o.shuffle, "Keep the rows in the file's order");
  add_seed(app, o.seed, "For the adapter's first values, the held-out rows and the order (default: 0)");
  add_count(app, "--rank", o.rank, 1, kMaxRank, "LoRA's rank (default: 16)");
  add_real(app, "--alpha", o.alpha, 1e-6, 1e6, "LoRA's update is scaled by alpha / rank (default: the rank)");
  app->add_flag("--rslora", o.rslora, "Scale it by alpha / sqrt(rank) instead");
  add_real(app, "--dropout", o.dropout, 0, 0.99, "Drop this share of LoRA's inputs (default: 0)");
  app->add_option_function<std::string>(
         "--target-modules",
         [&o](const std::string& text) {
           o.target_modules = text == "all-linear" ? std::set<std::string>() : names_in(text);
         },
         "The projections to adapt, as in q_proj,v_proj (default: all-linear)")
      ->check(not_empty)
      ->type_name("NAME,...");
  app->add_flag("--train-embeddings", o.train_embeddings, "Also train the embeddings and the head, whole");
  app->add_flag("--allow-untrained-tokens", o.allow_untrained_tokens,
                "Go on if the data has tokens that the model never trained");
  add_real(app, "--lr", o.learning_rate, 0, 10,
           "The peak learning rate (default: 2e-4, or more for a narrow model; for images, 1e-4)");
  add_count(app, "--warmup", o.warmup, 0, kMaxCount,
            "Warm-up steps (default: a tenth of the steps, up to 100; for images, 0)");
  app->add_option("--schedule", o.schedule,
                  "The decay after the warm-up (default: cosine; for images, constant)")
      ->check(CLI::IsMember({"cosine", "linear", "constant"}));

  add_real(app, "--weight-decay", o.optimizer.weight_decay, 0, 1e3, "AdamW's weight decay (default: 0)");
  add_real(app, "--max-grad-norm", o.optimizer.max_grad_norm, 0, 1e9,
           "Clip gradients to this norm (default: 1; 0 for never)");
  add_plan(app, o.plan, true);
  add_memory(app, o.quantize, o.plan);
  add_device(app, o.device);
  add_image_training(app, o.image);
}

void complete_train(CLI::App& command, TrainOptions& options) {
  if (const Path file = options.model; is_job_file(file)) {
    const std::string text = read_file(file, kMaxJobBytes);
    if (is_toolkit_job(text, file.string())) {
      take_toolkit_job(command, text, file.string(), options);
    } else {
      JobReader(command, file).read(text);
    }
  }
  if (options.data.empty()) throw CLI::RequiredError("DATA");
  options.image.set.folder = options.data;
  complete_image_training(command, options.image);
}

}  // namespace temper::cli
