#include "train/schedule.h"

#include <cmath>

#include "support/support.h"
#include "train/dealing.h"
#include "train/objectives/sft.h"

namespace temper {
namespace {

// Row i has `length(i)` tokens, all of them i.
std::vector<Example> examples_of(int rows, const std::function<int(int)>& length) {
  std::vector<Example> examples;
  for (int i = 0; i < rows; ++i) {
    examples.push_back({std::vector<int32_t>(length(i), i), std::vector<bool>(length(i), true)});
    examples.back().trained[0] = false;
  }
  return examples;
}

TEST(Schedule, WarmsUpThenDecays) {
  const auto rates = [](const char* decay) {
    std::vector<double> values;
    for (int step = 1; step <= 6; ++step)
      values.push_back(std::round(Schedule{100, 2, 6, decay}.learning_rate(step)));
    return values;
  };
  EXPECT_THAT(rates("linear"), ElementsAre(50, 100, 100, 75, 50, 25));
  EXPECT_THAT(rates("cosine"), ElementsAre(50, 100, 100, 85, 50, 15));
  EXPECT_THAT(rates("constant"), ElementsAre(50, 100, 100, 100, 100, 100));
}

TEST(Schedule, TheDefaultBatchFillsAGpuButLeavesFiftySteps) {
  EXPECT_EQ(default_batch_size(rows_of(examples_of(1000, [](int) { return 512; }))), 16);
  EXPECT_EQ(default_batch_size(rows_of(examples_of(228, [](int) { return 20; }))), 4);
  EXPECT_EQ(default_batch_size(rows_of(examples_of(30, [](int) { return 9000; }))), 1);
}

TEST(Schedule, TheDefaultLearningRateIsHigherForANarrowModel) {
  for (const auto& [width, rate] :
       {std::pair(64, 1e-3), {576, 5.3e-4}, {2048, 2.8e-4}, {4096, 2e-4}, {8192, 2e-4}})
    EXPECT_EQ(default_learning_rate(width), rate);
}

TEST(StepOrder, EachEpochHasEveryRowOnceInANewOrder) {
  const auto examples = examples_of(23, [](int i) { return 2 + i; });
  const Rows rows = rows_of(examples);
  StepOrder order(23, 5, 7);
  ASSERT_EQ(order.steps_per_epoch(), 5);
  EXPECT_EQ(workload_of(rows, StepOrder(23, 5, std::nullopt), 5, 1).most_tokens, 21 + 20 + 19 + 18 + 17);
  std::vector<Rows> epochs(2);
  for (int step = 1; step <= 10; ++step) {
    for (const Example* row : select(rows, order.items_of_step(step))) epochs[(step - 1) / 5].push_back(row);
  }
  EXPECT_NE(epochs[0], epochs[1]);
  for (const Rows& epoch : epochs)
    EXPECT_THAT(epoch, ::testing::UnorderedElementsAreArray(rows_of(examples)));
  EXPECT_EQ(StepOrder(23, 5, 7).items_of_step(7), order.items_of_step(7));
}

TEST(StepOrder, HeldOutRowsAreNotTrainedOn) {
  const auto examples = examples_of(20, [](int) { return 3; });
  Rows rows = rows_of(examples);
  const Rows held = hold_out(rows, 4, 1);
  EXPECT_EQ(held.size(), 4);
  rows.insert(rows.end(), held.begin(), held.end());
  EXPECT_THAT(rows, ::testing::UnorderedElementsAreArray(rows_of(examples)));
}

TEST(Packing, NoTargetOrKeyCrossesABoundary) {
  const auto examples = examples_of(40, [](int i) { return 2 + i * 7 % 30; });
  int64_t targets = 0;
  const Rows rows = rows_of(examples);
  const Batch all{.tokens = lengths_of(rows), .packing = {{50, INT64_MAX}}};
  for (const Items& group : micro_batches_of(all, shares_of(all, 1).front())) {
    const TokenBatch batch = pack(select(rows, group));
    EXPECT_LE(batch.size(), 50);
    for (size_t i = 0; i < batch.outputs.size(); ++i) EXPECT_EQ(batch.ids[batch.outputs[i]], batch.labels[i]);
    for (int i = 0; i < batch.size(); ++i) {
      EXPECT_EQ(batch.ids[batch.key_begin[i]], batch.ids[i]);
      EXPECT_EQ(batch.positions[i], i - batch.key_begin[i]);
      EXPECT_EQ(batch.key_end[i], i + 1);
    }
    targets += std::ssize(batch.labels);
  }
  EXPECT_EQ(targets, count(rows_of(examples)).targets);
}

}  // namespace
}  // namespace temper
