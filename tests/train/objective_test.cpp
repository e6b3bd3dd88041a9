// The seams of the trainer, through an objective and parameters that Temper does not have.

#include <numeric>

#include "infer/text/engine.h"
#include "jobs/train/train_data.h"
#include "train/small_model.h"

namespace temper {
namespace {

// DPO: -log sigmoid(beta * margin). Item i is rows 2i (chosen) and 2i + 1 (rejected), which share a pass. The
// reference is the model with its adapter off.
class PairObjective final : public Objective {
 public:
  PairObjective(Decoder& model, const Plan& plan, Rows rows)
      : model_(model),
        passes_(model, plan),
        rows_(std::move(rows)),
        capacity_{plan.micro_batch_tokens, plan.micro_batch_rows / 2} {}

  void dry_run() const override {
    for (const TokenBatch& batch : passes_.extremes(Task::kTrain)) {
      reference(batch);
      passes_.evaluate(batch);
      passes_.train(batch, [](const LogProbs& found) { return std::vector<float>(found.size()); });
    }
  }

  Batch batch(Task task, const Items& pairs, Random& /*random*/) override {
    Batch batch{
        .task = task, .targets = std::ssize(pairs), .packing = capacity_, .metrics = {"margin", "accuracy"}};
    for (const int64_t pair : pairs) batch.tokens.push_back(count(rows_in({pair})).tokens);
    batch.run = [=, this](const Items& own, Metrics& metrics) {
      const Rows rows = rows_in(select(pairs, own));
      const LogProbs before = reference(pack(rows));
      double loss = 0;
      const auto scales_of = [&](const LogProbs& now) {
        std::vector<float> scales;
        for (size_t i = 0; i < rows.size(); i += 2) {
          const int64_t chosen = targets_of(*rows[i]);
          const int64_t rejected = targets_of(*rows[i + 1]);
          double margin = 0;
          for (int64_t j = 0; j < chosen + rejected; ++j)
            margin += (j < chosen ? kBeta : -kBeta) * (now[scales.size() + j] - before[scales.size() + j]);
          loss += std::log1p(std::exp(-margin));
          metrics.add("margin", margin);
          metrics.add("accuracy", margin > 0 ? 1 : 0);
          const auto scale =
              static_cast<float>(kBeta / (1 + std::exp(margin)) / static_cast<double>(pairs.size()));
          scales.insert(scales.end(), chosen, scale);
          scales.insert(scales.end(), rejected, -scale);
        }
        return scales;
      };
      task == Task::kTrain ? passes_.train(pack(rows), scales_of) : scales_of(passes_.evaluate(pack(rows)));
      return loss;
    };
    return batch;
  }

 private:
  using LogProbs = TokenPasses::LogProbs;
  static constexpr double kBeta = 0.5;

  Rows rows_in(const Items& pairs) const {
    Rows rows;
    for (const int64_t pair : pairs) rows.insert(rows.end(), {rows_[2 * pair], rows_[2 * pair + 1]});
    return rows;
  }

  LogProbs reference(const TokenBatch& batch) const {
    model_.use_adapter(std::nullopt);
    LogProbs found = passes_.evaluate(batch);
    model_.use_adapter(0);
    return found;
  }

  Decoder& model_;
  TokenPasses passes_;
  Rows rows_;
  Batch::Capacity capacity_;
};

// Three pairs, which take two micro-batches.
struct PairRun {
  explicit PairRun(std::unique_ptr<Backend> device, bool trains_tables = false)
      : backend(std::move(device)), model(load(trains_tables)) {}

  std::unique_ptr<Decoder> load(bool trains_tables) {
    if (trains_tables) add_tables_to_adapter(spec, false);
    return load_model(*backend, spec, plan, Task::kTrain);
  }

  std::vector<float> gradient() {
    Random random(0);
    run_batch(objective.batch(Task::kTrain, {0, 1, 2}, random));
    return backend->read_floats(all.grad);
  }

  std::unique_ptr<Backend> backend;
  ModelSpec spec = random_spec(small_config(2));
  std::vector<Example> examples = random_examples({12, 9, 7, 14, 10, 6});
  Plan plan = plain_plan(*backend, spec.config, workload_of(rows_of(examples), Task::kTrain), 40);
  std::unique_ptr<Decoder> model;
  const nn::Parameter& all = model->adapter().trainables().groups.front().all();
  PairObjective objective{*model, plan, rows_of(examples)};
  Trainer trainer{model->adapter().trainables(), objective, plan};
};

TEST(Objective, ScalesThatDependOnTheLossGiveItsGradient) {
  for (const bool trains_tables : {false, true}) {
    PairRun run(open_cpu(1), trains_tables);
    const std::vector<float> gradient = run.gradient();
    const std::vector<float> values = run.backend->read_floats(run.all.value);
    // Along the gradient, in each quarter of the parameters. The last is of the head, if that is trained.
    for (size_t quarter = 0; quarter < 4; ++quarter) {
      const size_t first = quarter * values.size() / 4;
      const size_t end = first + values.size() / 4;
      const double norm =
          std::sqrt(std::inner_product(&gradient[first], gradient.data() + end, &gradient[first], 0.0));
      const auto loss_at = [&](double distance) {
        std::vector<float> moved = values;
        for (size_t i = first; i < end; ++i) moved[i] += static_cast<float>(distance * gradient[i] / norm);
        run.backend->write(run.all.value, moved);
        return run.trainer.evaluate(3, 3).mean();
      };
      EXPECT_NEAR((loss_at(1e-3) - loss_at(-1e-3)) / 2e-3 / norm, 1, 0.01) << trains_tables << " " << quarter;
    }
  }
}

TEST(Objective, ADeviceScalesRowsAsTheCpuDoes) {
  PairRun run(open_test_device());
  EXPECT_LT(relative_error(run.gradient(), PairRun(open_cpu(1)).gradient()),
            run.backend->activation_type() == DType::kF32 ? 1e-5 : 0.06);
}

TEST(Objective, TheTrainerLearnsItInFlatMemoryAndReportsItsMetrics) {
  PairRun run(open_cpu(1));
  const int64_t allocations = run.backend->allocation_count();
  const Loss before = run.trainer.evaluate(3, 2);
  const StepResult first = run.trainer.step({2, 0, 1}, Random(0), 1e-2);
  EXPECT_EQ(first.tokens, 58);
  EXPECT_NEAR(first.loss.mean(), before.mean(), 1e-5);
  for (int step = 0; step < 5; ++step) run.trainer.step({0, 1, 2}, Random(0), 1e-2);

  const Loss after = run.trainer.evaluate(3, 2);
  EXPECT_LT(after.mean(), before.mean() / 2);
  EXPECT_THAT(after.metrics.means(),
              ElementsAre(::testing::Pair("margin", ::testing::Gt(1)), ::testing::Pair("accuracy", 1)));
  EXPECT_THAT(describe(after), ::testing::EndsWith("  accuracy 1.0000"));
  EXPECT_EQ(run.backend->allocation_count(), allocations);
}

TEST(Objective, TrainingAndGenerationShareOnePlan) {
  const auto cpu = open_cpu(1);
  const ModelSpec spec = random_spec(small_config(2));
  const Workload workload{Task::kTrain, 32, 32, 1, 32};
  const Plan plan =
      make_plan(*cpu, spec, workload, {}, [](Decoder& model, const Plan& tried, MemoryMeter& meter) {
        const Engine engine(model, nullptr, {.context = 32, .cache_tokens = 64, .chunk = 32});
        meter.book(MemoryUse::kKvCache);
        const SftTrainer trainer(model, tried);
        meter.book(MemoryUse::kOptimizer);
      });
  const MemoryUse alone = plan_sft(*cpu, spec, workload, {}).memory;
  EXPECT_GE(plan.memory.of(MemoryUse::kKvCache), 2 * 2 * 64 * 32 * 4);
  EXPECT_EQ(plan.memory.of(MemoryUse::kOptimizer), alone.of(MemoryUse::kOptimizer));
  EXPECT_GE(plan.memory.on_device(), alone.on_device() + plan.memory.of(MemoryUse::kKvCache));
}

// Two matrices after two clipped steps, between which a new optimiser takes over the state.
std::vector<float> two_steps(size_t groups, bool eight_bit) {
  const auto cpu = open_cpu(1);
  Trainables trainables{*cpu};
  for (size_t i = 0; i < groups; ++i) trainables.groups.emplace_back(*cpu, 512 / groups, true);
  const auto noise = random_weights(1);
  for (const auto& [key, group] :
       {std::pair{"a", &trainables.groups.front()}, {"b", &trainables.groups.back()}})
    group->name(key, group->take(16, 16));
  trainables.write(*noise);
  TensorMap state;
  for (int step = 0; step < 2; ++step) {
    Optimizer optimizer(trainables, {.max_grad_norm = 0.01, .epsilon = 1e-3}, eight_bit);
    cpu->prepare([&] { optimizer.dry_run(); });
    if (step > 0) optimizer.write_state(state, step);
    for (const nn::ParameterGroup& group : trainables.groups) {
      for (const auto& [key, matrix] : group.named())
        cpu->write(matrix.grad, noise->take(key, {16, 16}).to_floats());
    }
    EXPECT_GT(optimizer.step(0.1), 0.01);
    state = optimizer.read_state();
  }
  std::vector<float> values;
  for (const auto& [key, tensor] : trainables.read())
    std::ranges::copy(tensor.to_floats(), std::back_inserter(values));
  return values;
}

TEST(Optimizer, SeveralGroupsAreClippedAndResumedAsOne) {
  for (const bool eight_bit : {false, true})
    EXPECT_LT(relative_error(two_steps(2, eight_bit), two_steps(1, eight_bit)), 1e-6) << eight_bit;
}

}  // namespace
}  // namespace temper
