#include "train/image_trainer.h"

#include <numeric>

#include "base/interrupt.h"

namespace temper {

ImageTrainer::ImageTrainer(Denoiser& model, const Plan& plan, const std::set<TokenLayout>& layouts,
                           const OptimizerOptions& optimizer, Ranks& ranks)
    : Optimizer(model.backend(), model.first_adapter(), plan, optimizer, ranks),
      model_(model),
      options_{plan.longest_row,
               model.make_recomputation(plan.recomputed_layers, plan.longest_row, plan.offload_inputs)} {
  prepare([&] {
    for (const TokenLayout& layout : layouts) {
      // Gaps in the workspace can make a layout need more than a slightly longer one, but not a quarter more.
      if (model.backend().counting_only() && 5 * count_tokens(model.config(), layout) < 4 * plan.longest_row)
        continue;
      const ImageExample blank{.grid = layout.grid, .prompt = blank_prompt(model.config(), layout.text)};
      run_one(blank, Task::kTrain, 1);
      run_one(blank, Task::kEvaluate, 1);
    }
  });
}

double ImageTrainer::run_one(const ImageExample& example, Task task, double share) const {
  Backend& backend = model_.backend();
  const int64_t width = model_.config().patch_width;
  const int64_t count = example.grid.area() * width;
  std::vector<float> noisy;
  std::vector<float> offsets;  // what turns a prediction into its error
  if (!backend.in_dry_run()) {
    Random random(example.noise_seed);
    noisy = gaussian_noise(random, count);
    offsets = example.patches.to_floats();
    const auto level = static_cast<float>(example.noise.level);
    for (int64_t i = 0; i < count; ++i) {
      const float velocity = noisy[i] - offsets[i];
      noisy[i] = offsets[i] + level * velocity;
      offsets[i] = -model_.velocity_sign() * velocity;
    }
  }
  const Tensor squares = backend.scratch(DType::kF32, 1, 1);
  const Tensor flat = backend.scratch(DType::kF32, 1, count);
  const Tensor errors{flat.buffer, flat.offset, flat.type, example.grid.area(), width, width};
  backend.write(flat, DType::kF32, offsets.data());

  nn::Tape tape = model_.make_tape(task == Task::kTrain);
  const nn::Var predicted = model_.predict(
      tape, {noisy, example.grid, example.prompt, example.noise.level, example.guidance}, options_);
  const double factor = example.noise.weight / static_cast<double>(count);
  tape.run(ops::Copy{predicted.value, errors, true});
  tape.run(ops::SumOfSquares{flat, squares});
  if (predicted.gradient) {
    const Tensor gradient = tape.like(predicted.value);
    tape.run(ops::ScaleBiasCap{.x = errors, .scale = static_cast<float>(2 * factor * share)});
    tape.run(ops::Copy{errors, gradient});
    tape.add_gradient(predicted.gradient, gradient);
  }
  tape.backward();
  return factor * backend.read_floats(squares).front();
}

Loss ImageTrainer::run(std::span<const ImageExample> examples, Task task) const {
  Loss loss{0, std::ssize(examples)};
  for (const ImageExample& example : examples) {
    ranks().stop_if_interrupted();
    if (task == Task::kEvaluate && interrupted()) return {};
    loss.sum += run_one(example, task, 1 / static_cast<double>(examples.size()));
  }
  return loss;
}

StepResult ImageTrainer::step(std::span<const ImageExample> examples, double learning_rate) {
  std::vector<int64_t> tokens;
  tokens.reserve(examples.size());
  for (const ImageExample& example : examples)
    tokens.push_back(count_tokens(model_.config(), {example.grid, example.prompt.tokens.shape[0]}));
  const std::vector<int> owners = assign_to_ranks(tokens, ranks().size());
  return take_step(learning_rate, std::reduce(tokens.begin(), tokens.end()), [&] {
    double sum = 0;
    for (size_t i = 0; i < examples.size(); ++i) {
      ranks().stop_if_interrupted();
      if (owners[i] == ranks().rank())
        sum += run_one(examples[i], Task::kTrain, 1 / static_cast<double>(examples.size()));
    }
    return Loss{ranks().sum(sum), std::ssize(examples)};
  });
}

std::vector<Module> adaptable_modules(const DenoiserConfig& config) {
  return layer_projections(config, config.family->adapts_paired_layers ? 0 : config.paired_layers);
}

}  // namespace temper
