#include "train/trainer.h"
#include "train/dealing.h"

#include "base/json.h"
#include "base/random.h"
#include "infer/text/engine.h"
#include "tiny_llama/tiny_llama.h"
#include "train/schedule.h"

namespace temper {
namespace {

void expect_pefts_gradients(const TinyLlama& t, const Loss& loss) {
  EXPECT_NEAR(loss.mean() / t.expected("loss")[0], 1, t.tolerance(1e-5) / 10);
  const TensorMap gradients = t.model->adapter().read(&nn::Parameter::grad).tensors;
  ASSERT_EQ(gradients.size(), 28);
  for (const auto& [key, gradient] : gradients) {
    EXPECT_LT(relative_error(gradient.to_floats(), t.expected(key)), t.tolerance(1e-5)) << key;
  }
}

// PEFT's values come from a padded batch with a row for each sequence, so this is also packed against
// unpacked.
TEST(Trainer, EverySplitIntoMicroBatchesGivesPeftsGradients) {
  const Workload all = workload_of(TinyLlama().rows, Task::kTrain);
  std::set<size_t> splits;
  for (const int64_t tokens : {all.longest_row, all.most_tokens / 2 + 8, all.most_tokens}) {
    const TinyLlama t;
    const SftTrainer trainer(*t.model, t.plan(tokens));
    splits.insert(micro_batches_of({.tokens = lengths_of(t.rows), .packing = {{tokens, INT64_MAX}}},
                                   {0, 1, 2, 3, 4, 5, 6, 7})
                      .size());
    expect_pefts_gradients(t, trainer.add_gradients(t.rows));
  }
  EXPECT_THAT(splits, ElementsAre(1, 2, 3));
}

TEST(Trainer, RecomputationGivesPeftsGradients) {
  const TinyLlama t;
  Plan plan = t.plan();
  plan.recomputed_layers = t.model->config().layers;
  expect_pefts_gradients(t, SftTrainer(*t.model, plan).add_gradients(t.rows));
}

// Eight rows in threes: every third step is an incomplete window.
TEST(Trainer, StepsFollowPyTorchsAdamW) {
  const TinyLlama t;
  StepOrder order(std::ssize(t.rows), 3, std::nullopt);
  const Schedule schedule{5e-3, 2, 10, "cosine"};
  SftTrainer trainer(*t.model, t.plan(workload_of(t.rows, order, schedule.steps, 1).most_tokens),
                     {.weight_decay = 0.1, .max_grad_norm = 2});
  for (int64_t step = 1; step <= schedule.steps; ++step) {
    const StepResult result =
        trainer.step(select(t.rows, order.items_of_step(step)), schedule.learning_rate(step));
    EXPECT_NEAR(result.loss.mean() / t.expected("losses")[step - 1], 1, t.tolerance(1e-4) / 10) << step;
    EXPECT_NEAR(result.grad_norm / t.expected("norms")[step - 1], 1, t.tolerance(1e-4)) << step;
  }
}

TEST(Trainer, RoomToSpareChangesNothing) {
  const TinyLlama t;
  const Example row{{5, 6, 7, 8, 9, 10, 11, 12, 13},
                    {false, false, false, false, false, false, true, true, true}};
  Example padded = row;
  padded.ids.resize(40, 0);
  padded.trained.resize(40, false);
  const Loss tight = SftTrainer(*t.model, t.plan_for({Task::kTrain, 9, 9, 1, 9})).evaluate({&row});
  const Loss roomy = SftTrainer(*t.model, t.plan_for({Task::kTrain, 9, 9, 22, 200})).evaluate({&padded});
  EXPECT_EQ(tight.targets, 3);
  EXPECT_EQ(roomy.targets, 3);
  EXPECT_EQ(roomy.sum, tight.sum);
}

// This tokenizer's pad token is its EOS.
TEST(Trainer, AnOverfittedModelStopsUnaided) {
  const TinyLlama t;
  const Json settings = read_json_object(tiny("model/tokenizer_config.json"));
  ASSERT_EQ(settings.at("pad_token"), settings.at("eos_token"));
  Json chat =
      Json::parse(R"([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Good day."}])");
  const Example row = t.codec.encode_conversation(chat, nullptr).at(0);
  SftTrainer trainer(*t.model, t.plan_for(workload_of({&row}, Task::kTrain)));
  for (int step = 0; step < 40; ++step) trainer.step({&row}, 2e-2);

  chat.erase(1);
  Engine engine(*t.model, &t.codec, {.context = 128, .cache_tokens = 128, .chunk = 128});
  const GenerationEvent reply = generate_reply(
      engine, {.prompt = t.codec.encode_chat_prompt(chat), .max_tokens = 30, .sampling = {.temperature = 0}});
  EXPECT_EQ(reply.text, "Good day.");
  EXPECT_EQ(reply.ending, Ending::kStopToken);
}

// Had the moments taken the NaN in, or moved at all, the steps after it would differ.
TEST(Trainer, AGradientThatIsNotFiniteReachesNeitherWeightsNorMoments) {
  for (const bool eight_bit : {false, true}) {
    const auto trained = [&](bool with_bad_step) {
      const TinyLlama t;
      Plan plan = t.plan();
      plan.eight_bit_moments = eight_bit;
      SftTrainer trainer(*t.model, plan);
      const nn::Parameter& all = t.model->adapter().trainables().groups.front().all();
      trainer.step(t.rows, 1e-2);
      if (with_bad_step) {
        t.backend->write(all.grad.slice_cols(0, 1), std::vector{NAN});
        const StepResult skipped = trainer.step(t.rows, 1e-2);
        EXPECT_TRUE(std::isfinite(skipped.loss.mean()));
        EXPECT_FALSE(std::isfinite(skipped.grad_norm));
      }
      trainer.step(t.rows, 1e-2);
      EXPECT_LT(trainer.evaluate(t.rows).mean(), t.expected("loss")[0] - 0.1);
      return t.backend->read_floats(all.value);
    };
    EXPECT_EQ(trained(true), trained(false)) << eight_bit;
  }
}

TEST(Trainer, TheSameStepsGiveTheSameBits) {
  const auto trained = [] {
    const TinyLlama t;
    SftTrainer trainer(*t.model, t.plan());
    for (int step = 0; step < 3; ++step) trainer.step(t.rows, 1e-2);
    return t.backend->read_floats(t.model->adapter().trainables().groups.front().all().value);
  };
  EXPECT_EQ(trained(), trained());
}

// A step that outgrew the planned workspace, or wanted a kernel that was not built, would throw.
TEST(Trainer, MemoryIsFlatOverStepsOfEveryLength) {
  const TinyLlama t;
  const int steps = environment("TEMPER_EMULATED_CHIP") ? 20 : 2000;
  SftTrainer trainer(*t.model, t.plan_for({Task::kTrain, 70, 2, 3, 210}, 100));
  const int64_t allocations = t.backend->allocation_count();
  Random random(1);
  int64_t peak = 0;
  for (int step = 0; step < steps; ++step) {
    std::vector<Example> examples(1 + random.below(3));
    for (Example& example : examples) {
      const int64_t length = 2 + random.below(69);
      const int64_t first_target = 1 + random.below(length - 1);
      for (int64_t i = 0; i < length; ++i) {
        example.ids.push_back(static_cast<int32_t>(random.below(200)));
        example.trained.push_back(i >= first_target);
      }
    }
    trainer.step(rows_of(examples), 1e-4);
    if (step % 10 == 0) trainer.evaluate(rows_of(examples));
    if (step == steps / 10) peak = t.backend->peak_bytes();
  }
  EXPECT_EQ(t.backend->allocation_count(), allocations);
  EXPECT_LE(t.backend->peak_bytes(), peak + (t.backend->info().is_cpu ? 2 * kMiB : 0));
}

}  // namespace
}  // namespace temper
