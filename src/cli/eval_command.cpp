#include <fmt/format.h>

#include <cmath>

#include "base/json.h"
#include "cli/commands.h"
#include "data/text/dataset.h"
#include "jobs/tune.h"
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

int run_eval(const EvalOptions& options, bool json) {
  const ModelSource source = find_model(options.model.model, options.model.adapter, ModelFiles::kAll);
  const DecoderConfig config = source.config();
  const Dataset data = load_dataset(options.data, open_codec(source, options.model.text),
                                    dataset_options(options.max_length, config.context, options.read, true));
  const ModelSpec model = open_model(source, config);
  const Loss loss = evaluate(*open_device(options.model.device), model, rows_of(data.examples),
                             plan_options(options.model, source, model));
  if (json) {
    print_json({{"loss", loss.mean()},
                {"tokens", loss.targets},
                {"rows", data.examples.size()},
                {"rows_cut", data.rows_cut},
                {"targets_cut", data.targets_cut},
                {"length_needed", data.length_needed}});
  } else {
    print(fmt::format("loss {:.4f} (perplexity {:.2f}) over {} target tokens in {} rows\n", loss.mean(),
                      std::exp(loss.mean()), loss.targets, data.examples.size()));
  }
  return 0;
}

}  // namespace

Command eval_command() { return {"eval", "Measure a model's loss on a dataset", run_eval}; }

}  // namespace temper::cli
