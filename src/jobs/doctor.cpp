#include "jobs/doctor.h"

#include <cmath>
#include <functional>

#include "backend/profile.h"
#include "base/error.h"
#include "base/log.h"
#include "base/random.h"
#include "infer/text/engine.h"
#include "train/objectives/sft.h"
#include "train/trainer.h"

namespace temper {
namespace {

using Problem = std::optional<std::string>;

constexpr int kTrainingSteps = 8;

DecoderConfig tiny_config() {
  return {.vocabulary = 96,
          .width = 128,
          .mlp_width = 172,
          .layers = 2,
          .heads = 2,
          .kv_heads = 1,
          .head_size = 64,
          .context = 64,
          .norm_epsilon = 1e-5F};
}

// The model learns three rows of random tokens by heart.
std::vector<double> train_tiny_model(Backend& backend) {
  const DecoderConfig config = tiny_config();
  Decoder model(backend, config, *random_weights(1), {.lora_rank = 16});
  model.add_adapter(new_adapter(config, 16, 32, 1), true);
  Random random(1);
  std::vector<Example> examples;
  for (const int length : {33, 9, 31}) {
    Example& example = examples.emplace_back();
    for (int i = 0; i < length; ++i) {
      example.ids.push_back(static_cast<int32_t>(random.below(config.vocabulary)));
      example.trained.push_back(i > 0);
    }
  }
  const Rows rows = rows_of(examples);
  const Plan plan = plain_plan(backend, config, workload_of(rows, Task::kTrain), count(rows).tokens);
  SftObjective objective(model, plan);
  Trainer trainer(model.adapter().trainables(), objective, plan);
  std::vector<double> losses(kTrainingSteps);
  for (double& loss : losses) loss = trainer.step(objective.batch_of(rows, Task::kTrain), 2e-3).loss.mean();
  return losses;
}

// bf16 moves a loss by about a thousandth of itself; the steps move it by a tenth.
Problem compare_training(const TrainingCheck& check) {
  for (int step = 0; step < kTrainingSteps; ++step) {
    if (!(std::abs(check.losses[step] / check.cpu_losses[step] - 1) < 0.005)) {
      return fmt::format("the loss of step {} is {:.4f}, but {:.4f} on the CPU", step + 1, check.losses[step],
                         check.cpu_losses[step]);
    }
  }
  if (!(check.losses.back() < 0.95 * check.losses.front())) return "the loss does not fall";
  return std::nullopt;
}

// Every token's log-probability at each step of two answers that run side by side. A bias dictates the
// answers, so that rounding cannot send two devices different ways.
std::vector<float> generate_with_tiny_model(Backend& backend) {
  const DecoderConfig config = tiny_config();
  Decoder model(backend, config, *random_weights(1));
  Engine engine(model, nullptr, {.context = 64, .cache_tokens = 128, .streams = 2, .chunk = 64});
  Random random(1);
  for (const int32_t length : {41, 5}) {
    GenerationRequest request{
        .max_tokens = 4, .sampling = {.logit_bias = {{length, 100}}}, .logprobs = config.vocabulary};
    for (int i = 0; i < length; ++i)
      request.prompt.push_back(static_cast<int32_t>(random.below(config.vocabulary)));
    engine.add(std::move(request));
  }
  std::vector<float> logprobs;
  while (!engine.idle()) {
    for (const GenerationEvent& event : engine.step()) {
      if (event.ids != std::vector{static_cast<int32_t>(event.counts.prompt)})
        fail("sampling does not take a token whose bias is 100");
      logprobs.resize(logprobs.size() + config.vocabulary);
      for (const auto& [id, logprob] : event.logprobs[0].top)
        logprobs.end()[id - config.vocabulary] = logprob;
    }
  }
  return logprobs;
}

// The logits spread by about 0.2, and bf16 moves them by a few thousandths.
Problem compare_generation(const std::vector<float>& tested, const std::vector<float>& cpu) {
  for (size_t i = 0; i < cpu.size(); ++i) {
    if (!(std::abs(tested[i] - cpu[i]) < 0.03))
      return fmt::format("a token's log-probability is {:.3f}, but {:.3f} on the CPU", tested[i], cpu[i]);
  }
  return std::nullopt;
}

}  // namespace

DoctorReport examine(Backend& tested, Backend& cpu, const std::vector<OpCase>& cases) {
  DoctorReport report;
  const auto attempt = [&](const std::string& check, const std::function<Problem()>& action) {
    show_progress(fmt::format("Checking {}", check));
    Problem problem;
    try {
      problem = action();
    } catch (const Error& error) {
      problem = error.what();
    }
    if (problem) report.failed.push_back({check, *problem});
    return !problem;
  };

  attempt("that kernels can be prepared", [&] {
    prepare_cases(cases, tested, cpu);
    return Problem();
  });
  for (const OpCase& op_case : cases) {
    report.passed += attempt(op_case.name, [&] { return check_case(op_case, tested, cpu); }) ? 1 : 0;
  }
  report.passed += attempt("training",
                           [&] {
                             report.training = {train_tiny_model(tested), train_tiny_model(cpu)};
                             return compare_training(report.training);
                           })
                       ? 1
                       : 0;
  const auto check_generation = [&] {
    return compare_generation(generate_with_tiny_model(tested), generate_with_tiny_model(cpu));
  };
  report.passed += attempt("generation", check_generation) ? 1 : 0;
  Limits limits;
  const bool has_limits = attempt("speed", [&] {
    limits = measure_limits(tested);
    report.gemm_tflops = limits.operations_per_second / 1e12;
    report.copy_gb_per_s = limits.bytes_per_second / 1e9;
    report.sizes = trial_sizes(limits, tested.available_bytes());
    return Problem();
  });
  if (has_limits) {
    std::vector<OpTime> times;
    for (const KernelTrial& trial : kernel_trials(tested, report.sizes)) {
      attempt("the speed of " + trial.name, [&] {
        times.emplace_back(trial.run()).name = trial.name;
        return Problem();
      });
    }
    report.kernels = beside_limits(times, limits);
  }
  show_progress("Checked", true);
  return report;
}

}  // namespace temper
