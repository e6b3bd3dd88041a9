// bench train and bench generate. They drive the Trainer and the Session that train and generate use.

#include <algorithm>
#include <cmath>

#include "backend/profile.h"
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
  Blueprint model;
  PlanOptions options;
  std::unique_ptr<Backend> backend;
};

// A dense model's speed depends on its shape alone, so a configuration file gets random weights.
Bench open_bench(const BenchOptions& options) {
  const std::string& name = options.model.model;
  const bool shape_only = Path(name).extension() == ".json";
  const ModelSource source = shape_only ? ModelSource() : find_model(name, "", ModelFiles::kAll);
  Blueprint model = shape_only ? Blueprint{read_decoder_config(name), random_weights(options.seed)}
                               : open_blueprint(source, source.config());
  const PlanOptions plan = plan_options(options.model, source, model);
  return {std::move(model), plan, open_device(options.model.device)};
}

std::vector<int32_t> random_ids(Random& random, int64_t count, const DecoderConfig& config) {
  std::vector<int32_t> ids(count);
  for (int32_t& id : ids) id = static_cast<int32_t>(random.below(config.vocabulary));
  return ids;
}

// Of the rounds after the warm-up.
double median(std::vector<double> values, int64_t warmup) {
  values.erase(values.begin(), values.begin() + warmup);
  std::sort(values.begin(), values.end());
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

// A line for each kind of op, with the time that the device's measured limits would allow.
Json profile_of(Backend& backend, const std::function<void()>& round) {
  const std::vector<OpTime> times = profile(backend, round);
  const Limits limits = measure_limits(backend);
  Json ops = Json::array();
  for (const OpTime& op : times) {
    ops.push_back({{"op", op.name},
                   {"calls", op.calls},
                   {"ms", 1e3 * op.seconds},
                   {"limit_ms", 1e3 * limit_seconds(op, limits)}});
  }
  return {{"copy_gb_per_s", limits.bytes_per_second / 1e9},
          {"matmul_gflop_per_s", limits.operations_per_second / 1e9},
          {"ops", ops}};
}

void print_profile(const Json& profile) {
  print(
      fmt::format("\nLimits: a copy moves {:.0f} GB/s, and a large product does {:.0f} GFLOP/s\n{:<40} {:>6} "
                  "{:>10} {:>10}\n",
                  profile.at("copy_gb_per_s").get<double>(), profile.at("matmul_gflop_per_s").get<double>(),
                  "op", "calls", "ms", "limit"));
  double total = 0;
  double total_limit = 0;
  for (const Json& op : profile.at("ops")) {
    const auto ms = op.at("ms").get<double>();
    const auto limit = op.at("limit_ms").get<double>();
    print(fmt::format("{:<40} {:>6} {:>10.2f} {:>10.2f}\n", op.at("op").get<std::string>(),
                      op.at("calls").get<int64_t>(), ms, limit));
    total += ms;
    total_limit += limit;
  }
  print(fmt::format("{:<47} {:>10.2f} {:>10.2f}\n", "total", total, total_limit));
}

// `round` is one more of those that were timed.
void report(Json figures, const Plan& plan, Backend& backend, const BenchOptions& options,
            const std::function<void()>& round, bool json) {
  figures["peak_gib"] = static_cast<double>(backend.peak_bytes()) / kGiB;
  figures["planned_gib"] = static_cast<double>(plan.memory.on_device()) / kGiB;
  figures["device"] = backend.info().name;
  const Json profile = options.profile ? profile_of(backend, round) : Json();
  if (json) {
    if (options.profile) figures["profile"] = profile;
    return print_json(figures);
  }
  for (const auto& [key, value] : figures.items()) {
    print(fmt::format("{:<20} {}\n", key,
                      value.is_number_float() ? fmt::format("{:.2f}", value.get<double>()) : to_text(value)));
  }
  if (options.profile) print_profile(profile);
}

}  // namespace

int run_bench_train(const BenchOptions& options, bool json) {
  Bench bench = open_bench(options);
  Backend& backend = *bench.backend;
  const DecoderConfig& config = bench.model.config;
  bench.model.adapter = new_adapter(config, options.rank, static_cast<double>(options.rank), options.seed);
  const Workload workload{Task::kTrain, options.seq, options.seq, options.batch, options.batch * options.seq,
                          "--seq"};
  const Plan plan = plan_training(backend, bench.model, workload, bench.options);
  if (options.dry_run) {
    print_plan(plan, backend, config, json);
    return 0;
  }
  inform("Plan: {}", describe(plan, config));
  const auto model = load_model(backend, bench.model, plan, Task::kTrain);
  bench.model.adapter.reset();
  Trainer trainer(*model, plan);

  Random random(options.seed);
  const auto take_step = [&] {
    std::vector<Example> examples(options.batch);
    for (Example& example : examples) {
      example = {random_ids(random, options.seq, config), std::vector<bool>(options.seq, true)};
      example.trained[0] = false;
    }
    return trainer.step(rows_of(examples), TrainOptions().learning_rate);
  };
  std::vector<double> seconds;
  double first_step = 0;
  StepResult last;
  for (int64_t step = 0; step < options.warmup + options.steps; ++step) {
    last = take_step();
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
          {"micro_batch_tokens", plan.micro_batch_tokens},
          {"recompute", plan.recomputed_layers > 0},
          {"first_step_s", first_step}},
         plan, backend, options, take_step, json);
  return 0;
}

int run_bench_generate(const BenchOptions& options, bool json) {
  if (options.batch != 1) throw UsageError("Temper generates one sequence at a time, so --batch must be 1");
  const Bench bench = open_bench(options);
  Generator generator(*bench.backend, bench.model, options.seq + options.new_tokens, bench.options,
                      "a --seq and an -n that add up to");
  Sampler sampler({.temperature = 0});

  Random random(options.seed);
  std::vector<double> prompt_seconds;
  std::vector<double> decode_seconds;
  double first_step = 0;
  const auto round = [&] {
    // The first token comes from the prompt's pass, and each of the others from a step of its own.
    const Stopwatch watch;
    std::optional<double> after_prompt;
    generator.session.generate(random_ids(random, options.seq, bench.model.config), options.new_tokens + 1,
                               sampler, [&](int32_t) {
                                 if (!after_prompt) after_prompt = watch.seconds();
                                 if (first_step == 0) first_step = options.since_start.seconds();
                                 return true;
                               });
    prompt_seconds.push_back(*after_prompt);
    decode_seconds.push_back(watch.seconds() - *after_prompt);
  };
  for (int64_t i = 0; i < options.warmup + options.steps; ++i) round();
  report({{"tokens_per_s", static_cast<double>(options.new_tokens) / median(decode_seconds, options.warmup)},
          {"prompt_tokens_per_s", static_cast<double>(options.seq) / median(prompt_seconds, options.warmup)},
          {"first_step_s", first_step}},
         generator.plan, *bench.backend, options, round, json);
  return 0;
}

}  // namespace temper::cli
