#include <fmt/format.h>

#include <cmath>

#include "base/json.h"
#include "cli/commands.h"
#include "data/text/dataset.h"
#include "jobs/tune.h"
#include "text/chat/answer_reader.h"
#include "train/objectives/sft.h"

namespace temper::cli {
namespace {

struct EvalOptions {
  ModelOptions model;
  std::string data;
  std::optional<int64_t> max_length;
  ReadOptions read;

  void declare(OptionTable& table) {
    model.declare(table, Task::kEvaluate);
    declare_data(table, data, max_length);
    read.declare(table);
  }
};

std::vector<Example> reasoning_in(const std::vector<Example>& examples, const TextCodec& codec) {
  std::vector<Example> found;
  for (const Example& example : examples) {
    if (!example.has_reasoning) continue;
    if (Example part = reasoning_of(example, codec); targets_of(part) > 0) found.push_back(std::move(part));
  }
  return found;
}

Json mean_of(const Loss& loss) { return loss.targets > 0 ? Json(loss.mean()) : Json(); }

int run_eval(const EvalOptions& options, bool json) {
  const ModelSource source = find_model(options.model.model, options.model.adapter, ModelFiles::kAll);
  const DecoderConfig config = source.config();
  const TextCodec codec = open_codec(source, options.model.text);
  const Dataset data = load_dataset(
      options.data, codec,
      dataset_options(options.max_length, config.context, options.read, true, options.model.device.threads));
  const ModelSpec model = open_model(source, config);
  const auto backend = open_device(options.model.device);
  const PlanOptions plan = plan_options(options.model, source, model);
  const Loss loss = evaluate(*backend, model, rows_of(data.examples), plan);
  Loss reasoning;
  if (const std::vector<Example> parts = reasoning_in(data.examples, codec); !parts.empty())
    reasoning = evaluate(*backend, open_model(source, config), rows_of(parts), plan);
  const Loss answers{loss.sum - reasoning.sum, loss.targets - reasoning.targets};
  if (json) {
    print_json({{"loss", loss.mean()},
                {"tokens", loss.targets},
                {"rows", data.examples.size()},
                {"rows_cut", data.rows_cut},
                {"targets_cut", data.targets_cut},
                {"length_needed", data.length_needed},
                {"reasoning_tokens", reasoning.targets},
                {"reasoning_loss", mean_of(reasoning)},
                {"answer_loss", mean_of(answers)}});
    return 0;
  }
  print(fmt::format("loss {:.4f} (perplexity {:.2f}) over {} target tokens in {} rows\n", loss.mean(),
                    std::exp(loss.mean()), loss.targets, data.examples.size()));
  if (reasoning.targets > 0 && answers.targets > 0) {
    print(fmt::format("reasoning {:.4f} over {} of them, answers {:.4f} over {}\n", reasoning.mean(),
                      reasoning.targets, answers.mean(), answers.targets));
  }
  return 0;
}

}  // namespace

Command eval_command() { return {"eval", "Measure a model's loss on a dataset", run_eval}; }

}  // namespace temper::cli
