#include "train/objectives/flow_matching.h"

#include <array>

namespace temper {
namespace {

constexpr std::array kHeldOutLevels{0.125, 0.375, 0.625, 0.875};

}  // namespace

FlowMatchingObjective::FlowMatchingObjective(const Denoiser& model, const Plan& plan,
                                             std::set<TokenLayout> layouts, Examples examples)
    : model_(model),
      options_{plan.longest_row,
               model.make_recomputation(plan.recomputed_layers, plan.longest_row, plan.offload_inputs)},
      layouts_(std::move(layouts)),
      examples_(std::move(examples)) {}

void FlowMatchingObjective::dry_run() const {
  for (const TokenLayout& layout : layouts_) {
    // Gaps in the workspace can make a layout need more than a slightly longer one, but not a quarter more.
    if (model_.backend().counting_only() &&
        5 * count_tokens(model_.config(), layout) < 4 * options_.most_tokens)
      continue;
    const ImageExample blank{.grid = layout.grid, .prompt = blank_prompt(model_.config(), layout.text)};
    run_one(blank, Task::kTrain, 1);
    run_one(blank, Task::kEvaluate, 1);
  }
}

// The image's loss. In training, `share` is its weight in the gradient.
double FlowMatchingObjective::run_one(const ImageExample& example, Task task, double share) const {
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

Batch FlowMatchingObjective::batch_of(std::vector<ImageExample> examples, Task task) const {
  Batch batch{.task = task, .targets = std::ssize(examples)};
  for (const ImageExample& example : examples)
    batch.tokens.push_back(count_tokens(model_.config(), {example.grid, example.prompt.tokens.shape[0]}));
  batch.run = [this, task, examples = std::move(examples)](const Items& own, Metrics&) {
    return run_one(examples[own.front()], task, 1 / static_cast<double>(examples.size()));
  };
  return batch;
}

Batch FlowMatchingObjective::batch(Task task, const Items& items, Random& random) {
  std::vector<ImageExample> examples;
  for (const int64_t item : items) examples.push_back(examples_(task, item, random));
  Batch batch = batch_of(examples, task);
  if (task == Task::kTrain) return batch;
  batch.targets *= std::ssize(kHeldOutLevels);
  batch.run = [this, items, examples](const Items& own, Metrics&) {
    ImageExample example = examples[own.front()];
    double sum = 0;
    for (size_t i = 0; i < kHeldOutLevels.size(); ++i) {
      example.noise.level = kHeldOutLevels.at(i);
      example.noise_seed = items[own.front()] * kHeldOutLevels.size() + i;  // the same at every evaluation
      sum += run_one(example, Task::kEvaluate, 0);
    }
    return sum;
  };
  return batch;
}

std::vector<Module> adaptable_modules(const DenoiserConfig& config) {
  return layer_projections(config, config.family->adapts_paired_layers ? 0 : config.paired_layers);
}

}  // namespace temper
