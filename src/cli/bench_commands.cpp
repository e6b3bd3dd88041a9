// bench train and bench generate. They drive the Trainer and the Session that train and generate use.

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/random.h"
#include "cli/commands.h"
#include "infer/session.h"
#include "models/model_source.h"

namespace temper::cli {
namespace {

struct Bench {
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Decoder> model;
};

// A dense model's speed depends on its shape alone, so a configuration file gets random weights.
Bench open_bench(const BenchOptions& options) {
  Bench bench;
  if (Path(options.model.model).extension() == ".json") {
    const DecoderConfig config = read_decoder_config(options.model.model);
    bench.backend = open_device(options.model.device);
    bench.model = std::make_unique<Decoder>(*bench.backend, config, *random_weights(options.seed));
  } else {
    const ModelSource source = find_model(options.model.model, "", ModelFiles::kAll);
    const DecoderConfig config = source.config();
    bench.backend = open_device(options.model.device);
    bench.model = load_model(*bench.backend, source, config);
  }
  return bench;
}

std::vector<int32_t> random_ids(Random& random, int64_t count, const Decoder& model) {
  std::vector<int32_t> ids(count);
  for (int32_t& id : ids) id = static_cast<int32_t>(random.below(model.config().vocabulary));
  return ids;
}

// Of the rounds after the warm-up.
double median(std::vector<double> values, int64_t warmup) {
  values.erase(values.begin(), values.begin() + warmup);
  std::sort(values.begin(), values.end());
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

void report(Json figures, const Backend& backend, double first_step, bool json) {
  figures["peak_gib"] = static_cast<double>(backend.peak_bytes()) / kGiB;
  figures["first_step_s"] = first_step;
  figures["device"] = backend.info().name;
  if (json) return print_json(figures);
  for (const auto& [key, value] : figures.items()) {
    print(fmt::format("{:<20} {}\n", key,
                      value.is_number_float() ? fmt::format("{:.2f}", value.get<double>()) : to_text(value)));
  }
}

}  // namespace

int run_bench_train(const BenchOptions& options, bool json) {
  const auto [backend, model] = open_bench(options);
  model->attach(new_adapter(model->linears(), options.rank, static_cast<double>(options.rank), options.seed),
                true);
  Trainer trainer(*model, {options.seq, options.batch * options.seq}, options.plan, {});

  Random random(options.seed);
  std::vector<double> seconds;
  double first_step = 0;
  StepResult last;
  for (int64_t step = 0; step < options.warmup + options.steps; ++step) {
    std::vector<Example> examples(options.batch);
    for (Example& example : examples) {
      example = {random_ids(random, options.seq, *model), std::vector<bool>(options.seq, true)};
      example.trained[0] = false;
    }
    last = trainer.step(rows_of(examples), TrainOptions().learning_rate);
    if (!std::isfinite(last.grad_norm)) fail("the gradient of step {} is not finite", step + 1);
    seconds.push_back(last.seconds);
    if (step == 0) first_step = options.since_start.seconds();
    show_progress(fmt::format("step {}/{}  {:.0f} tokens/s", step + 1, options.warmup + options.steps,
                              last.tokens_per_second()),
                  step + 1 == options.warmup + options.steps);
  }
  report({{"tokens_per_s", static_cast<double>(last.tokens) / median(seconds, options.warmup)},
          {"loss", last.loss.mean()},
          {"grad_norm", last.grad_norm},
          {"micro_batch_tokens", trainer.plan().micro_batch_tokens},
          {"recompute", trainer.plan().recompute}},
         *backend, first_step, json);
  return 0;
}

int run_bench_generate(const BenchOptions& options, bool json) {
  if (options.batch != 1) throw UsageError("Temper generates one sequence at a time, so --batch must be 1");
  const auto [backend, model] = open_bench(options);
  Session session(*model, options.seq + options.new_tokens);
  Sampler sampler({.temperature = 0});

  Random random(options.seed);
  std::vector<double> prompt_seconds;
  std::vector<double> decode_seconds;
  double first_step = 0;
  for (int64_t round = 0; round < options.warmup + options.steps; ++round) {
    // The first token comes from the prompt's pass, and each of the others from a step of its own.
    const Stopwatch watch;
    std::optional<double> after_prompt;
    session.generate(random_ids(random, options.seq, *model), options.new_tokens + 1, sampler, [&](int32_t) {
      if (!after_prompt) after_prompt = watch.seconds();
      if (first_step == 0) first_step = options.since_start.seconds();
      return true;
    });
    prompt_seconds.push_back(*after_prompt);
    decode_seconds.push_back(watch.seconds() - *after_prompt);
  }
  report({{"tokens_per_s", static_cast<double>(options.new_tokens) / median(decode_seconds, options.warmup)},
          {"prompt_tokens_per_s", static_cast<double>(options.seq) / median(prompt_seconds, options.warmup)}},
         *backend, first_step, json);
  return 0;
}

}  // namespace temper::cli
