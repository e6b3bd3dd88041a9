// Rows that share their first tokens: the tree must give what the whole rows give.

#include <numeric>
#include <set>

#include "backend/cpu/cpu_backend.h"
#include "models/stored_family.h"
#include "train/dealing.h"
#include "train/small_model.h"

namespace temper {
namespace {

// Each row starts with some of an earlier one, or all of it, and may add nothing. Any token may be a target.
std::vector<Example> random_tree(uint64_t seed, int64_t rows) {
  Random random(seed);
  std::vector<Example> examples(rows);
  for (int64_t i = 0; i < rows; ++i) {
    std::vector<int32_t>& ids = examples[i].ids;
    if (i > 0) ids = examples[random.below(i)].ids;
    if (random.below(3) > 0) ids.resize(random.below(std::ssize(ids) + 1));
    const int64_t added = i == 0 ? 20 : random.below(3) * random.below(8);
    const auto length = std::clamp<size_t>(ids.size() + added, 2, 40);
    while (ids.size() < length) ids.push_back(static_cast<int32_t>(random.below(4) * 20 + 3));
    for (size_t at = 0; at < length; ++at)
      examples[i].trained.push_back(at + 1 == length || (at > 0 && random.below(2) > 0));
  }
  return examples;
}

int64_t distinct_prefixes(const Rows& rows) {
  std::set<std::vector<int32_t>> prefixes;
  for (const Example* row : rows) {
    for (int64_t length = 1; length < length_of(*row); ++length)
      prefixes.emplace(row->ids.begin(), row->ids.begin() + length);
  }
  return std::ssize(prefixes);
}

struct Outcome {
  Loss loss;
  double held_out = 0;
  TensorMap gradients;
};

using PlanChange = std::function<void(Plan&)>;

// A spec gives its weights only once.
Outcome outcome_of(Backend& backend, const std::function<ModelSpec()>& make_spec, const Rows& rows,
                   bool shares, const PlanChange& change = {}, int steps = 1) {
  const ModelSpec spec = make_spec();
  const Workload workload = workload_of(rows, Task::kTrain);
  Plan plan = plain_plan(backend, spec.config, workload, workload.most_tokens);
  plan.placement.lora_rank = spec.adapter->rank;
  plan.path_tokens = shares ? workload.most_tokens : 0;
  if (change) change(plan);
  const auto model = load_model(backend, spec, plan, Task::kTrain);
  const SftTrainer trainer(*model, plan);
  const int64_t allocations = backend.allocation_count();
  Outcome outcome{.held_out = trainer.evaluate(rows).mean()};
  for (int step = 0; step < steps; ++step) outcome.loss = trainer.add_gradients(rows, 5);
  EXPECT_EQ(backend.allocation_count(), allocations);
  outcome.gradients = model->adapter().read(&nn::Parameter::grad).tensors;
  return outcome;
}

void expect_same_outcome(const Outcome& found, const Outcome& wanted, double tolerance) {
  EXPECT_NEAR(found.loss.mean() / wanted.loss.mean(), 1, tolerance);
  EXPECT_NEAR(found.held_out / wanted.held_out, 1, tolerance);
  for (const auto& [key, gradient] : wanted.gradients) {
    // A gate with one output has a B of a few values, which cancel: rounding to 16 bits moves them by a
    // fifth.
    if (tolerance > 1e-3 && gradient.count() <= 16) continue;
    EXPECT_LT(relative_error(found.gradients.at(key).to_floats(), gradient.to_floats()), tolerance) << key;
  }
}

TEST(PrefixTree, EachTokenIsComputedOnceAndNothingChanges) {
  const auto cpu = open_cpu(1);
  for (uint64_t seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    const auto spec = [&] {
      ModelSpec made = random_spec(small_config(2));
      made.adapter->dropout = seed % 2 == 0 ? 0 : 0.2;
      return made;
    };
    const std::vector<Example> examples = random_tree(seed, 6 + static_cast<int64_t>(seed) / 2);
    const Rows rows = rows_of(examples);
    const Outcome whole = outcome_of(*cpu, spec, rows, false), tree = outcome_of(*cpu, spec, rows, true);
    expect_same_outcome(tree, whole, 1e-5);
    EXPECT_EQ(whole.loss.metrics.computed_tokens, count(rows).tokens - std::ssize(rows));
    EXPECT_EQ(tree.loss.metrics.computed_tokens, distinct_prefixes(rows));
    expect_same_outcome(outcome_of(*cpu, spec, rows, true,
                                   [](Plan& plan) {
                                     plan.micro_batch_tokens = 45;
                                     plan.path_tokens = 100;
                                     plan.recomputed_layers = 2;
                                   }),
                        whole, 1e-5);
  }
}

TEST(PrefixTree, LongRopeKeepsLongRowsApartFromShortOnes) {
  const auto cpu = open_cpu(1);
  DecoderConfig config = small_config(2);
  config.rope.long_rope = {.divisors = std::vector(8, 4.0F), .original_context = 16};
  const auto spec = [&] { return random_spec(config); };
  const std::vector<Example> examples = random_tree(1, 12);
  const Outcome tree = outcome_of(*cpu, spec, rows_of(examples), true);
  expect_same_outcome(tree, outcome_of(*cpu, spec, rows_of(examples), false), 1e-5);
  EXPECT_GT(tree.loss.metrics.computed_tokens, distinct_prefixes(rows_of(examples)));
}

TEST(PrefixTree, TheLikeliestTokensComeBackInTheRowsOrder) {
  const auto cpu = open_cpu(1);
  const auto spec = [] { return random_spec(small_config(2)); };
  const std::vector<Example> examples = random_tree(2, 12);
  std::vector<int32_t> together, one_by_one;
  evaluate(*cpu, spec(), rows_of(examples), {}, &together);
  for (const Example& row : examples) {
    std::vector<int32_t> own;
    evaluate(*cpu, spec(), {&row}, {}, &own);
    one_by_one.insert(one_by_one.end(), own.begin(), own.end());
  }
  EXPECT_EQ(together, one_by_one);
}

class FamilyTrees : public ::testing::TestWithParam<const char*> {};

// Windows and sinks, DeltaNet with experts, shared keys with per-layer inputs, and the short convolution.
INSTANTIATE_TEST_SUITE_P(, FamilyTrees, ::testing::Values("gpt_oss", "qwen3_5_moe", "gemma4-shared", "lfm2"),
                         family_test_name);

TEST_P(FamilyTrees, GiveWhatWholeRowsGive) {
  const auto backend = open_test_device();
  const bool exact = backend->activation_type() == DType::kF32;
  const auto spec = [] { return stored_family(GetParam()); };
  const int steps = exact ? 1 : 3;  // the third is replayed
  for (uint64_t seed = 0; seed < (exact ? 6 : 1); ++seed) {
    SCOPED_TRACE(seed);
    const std::vector<Example> examples = random_tree(seed, 7);
    const Rows rows = rows_of(examples);
    const Outcome tree = outcome_of(
        *backend, spec, rows, true,
        [&](Plan& plan) { plan.recomputed_layers = seed % 2 == 0 ? 0 : plan.layers; }, steps);
    EXPECT_EQ(tree.loss.metrics.computed_tokens, distinct_prefixes(rows));
    expect_same_outcome(tree, outcome_of(*backend, spec, rows, false, {}, steps), exact ? 1e-5 : 0.06);
  }
}

// The delta rule's kernels find where a sequence starts by subtracting a position.
TEST(PrefixTree, PositionsCountUpFromZeroInThePaddingToo) {
  const std::vector<Example> examples = random_tree(3, 9);
  const Rows rows = rows_of(examples);
  TokenBatch tree = pack(select(rows, prefix_order(rows).rows), {.as_tree = true});
  for (int32_t i = 0; i < 50; ++i) tree.paths.push_back(7 * i % 20);
  const std::vector<int32_t> positions = tree.path_positions();
  EXPECT_GE(std::ranges::max(positions), 19);
  for (size_t i = 1; i < positions.size(); ++i)
    EXPECT_TRUE(positions[i] == 0 || positions[i] == positions[i - 1] + 1) << i;
}

// Four families of eight rows, which differ only in their last 10 tokens of 100.
Batch four_families() {
  Batch batch{.tokens = std::vector<int64_t>(32, 100), .shared = std::vector<int64_t>(32, 90)};
  for (const int first : {0, 8, 16, 24}) batch.shared[first] = 0;
  return batch;
}

TEST(Dealing, RanksAndMicroBatchesKeepFamiliesTogether) {
  Batch batch = four_families();
  for (const Items& share : shares_of(batch, 4)) EXPECT_EQ(tree_tokens(batch, share), 170);
  batch.packing = {{340, 32, 3200}};
  const std::vector<Items> micro_batches = micro_batches_of(batch, shares_of(batch, 1).front());
  ASSERT_EQ(micro_batches.size(), 2);
  EXPECT_EQ(tree_tokens(batch, micro_batches.front()), 340);
}

TEST(Dealing, EveryItemIsDealtOnceAndWithinTheCapacity) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    Random random(seed);
    const std::vector<Example> examples = random_tree(seed, 1 + random.below(30));
    const PrefixOrder order = prefix_order(rows_of(examples));
    const Rows rows = select(rows_of(examples), order.rows);
    const Batch::Capacity most{40 + random.below(60), 1 + random.below(20), 100 + random.below(200)};
    const Batch batch{.tokens = lengths_of(rows), .shared = order.shared, .packing = most};
    Items dealt, all(rows.size());
    for (const Items& share : shares_of(batch, 1 + static_cast<int>(random.below(5)))) {
      for (const Items& items : micro_batches_of(batch, share)) {
        const TokenBatch tree = pack(select(rows, items), {.as_tree = true});
        EXPECT_EQ(tree.size(), tree_tokens(batch, items));
        EXPECT_TRUE(tree.size() <= most.tokens && std::ssize(items) <= most.items &&
                    std::ssize(tree.paths) <= most.path_tokens)
            << seed;
        dealt.insert(dealt.end(), items.begin(), items.end());
      }
    }
    std::iota(all.begin(), all.end(), 0);
    EXPECT_THAT(dealt, ::testing::UnorderedElementsAreArray(all));
  }
}

TEST(PrefixTree, IsPlannedOnlyWhereItPays) {
  struct WithLibrary : PretendGpu {
    bool has_attention_library(int64_t /*head_size*/) const override { return true; }
  } gpu;
  const ModelSpec spec = random_spec(small_config(1));
  const auto path_tokens = [&](Backend& backend, int shared, const PlanOptions& options = {}) {
    std::vector<Example> examples = random_examples({60, 60, 60, 60});
    for (Example& row : examples) std::fill_n(row.ids.begin(), shared, 1);
    return plan_sft(backend, spec, workload_of(rows_of(examples), Task::kTrain), options).path_tokens;
  };
  const auto cpu = open_cpu(1);
  EXPECT_EQ(path_tokens(*cpu, 1), 0);
  EXPECT_EQ(path_tokens(*cpu, 8), 240);
  EXPECT_EQ(path_tokens(*cpu, 8, {.share_prefixes = false}), 0);
  EXPECT_EQ(path_tokens(gpu, 8), 0);
  EXPECT_EQ(path_tokens(gpu, 40), 240);
}

}  // namespace
}  // namespace temper
