// --quantize, --optimizer, --memory-limit, --dry-run and --profile.

#include "cli/program.h"

namespace temper {
namespace {

TEST_F(Cli, AQuantisedRunIsUsedAsItWasTrained) {
  const Outcome trained = temper(
      "train model rows.jsonl -o run --quantize nf4 --optimizer adamw8bit --steps 12 --batch-size 4 --lr "
      "1e-2 --valid rows.jsonl --json");
  ASSERT_EQ(trained.status, 0) << trained.err;
  const double before = trained.json()["valid_loss_before"];
  const double after = trained.json()["valid_loss_after"];
  EXPECT_LT(after, before - 1);
  const Json record = Json::parse(read("run/run.json"));
  EXPECT_EQ(record["base"]["quantize"], "nf4");
  EXPECT_EQ(record["options"]["optimizer"], "adamw8bit");

  const auto loss_of = [&](const std::string& model) {
    return temper("eval " + model + " rows.jsonl --json").json()["loss"].get<double>();
  };
  EXPECT_NEAR(loss_of("run"), after, 1e-5);
  EXPECT_GT(std::abs(loss_of("run --quantize none") - after), 1e-4);
  EXPECT_NEAR(loss_of("model --quantize nf4"), before, 1e-5);
  EXPECT_LT(std::abs(loss_of("model --quantize int8") - loss_of("model")),
            std::abs(before - loss_of("model")));
  EXPECT_THAT(temper("generate run -p Hi -n 2").err, HasSubstr("quantised to nf4, as in training"));
}

TEST_F(Cli, ADryRunPrintsThePlanOfTheRealRunAndNeedsNoWeights) {
  const std::string train = "train model rows.jsonl -o run --steps 2 --quantize int8 --json";
  const Json plan = temper(train + " --dry-run").json();
  EXPECT_FALSE(fs::exists(folder.path() / "run"));
  const Json& bytes = plan.at("bytes");
  int64_t sum = 0;
  for (const char* kind : {"weights", "adapter", "optimizer", "positions", "workspace"}) {
    EXPECT_GT(bytes.at(kind), 0) << kind;
    sum += bytes.at(kind).get<int64_t>();
  }
  EXPECT_EQ(bytes.at("total"), sum);
  ASSERT_EQ(temper(train).status, 0);
  EXPECT_EQ(Json::parse(read("run/run.json"))["plan"], plan);

  fs::remove(folder.path() / "model/model.safetensors");
  const Outcome bare = temper("train model rows.jsonl --dry-run");
  EXPECT_THAT(bare.out, AllOf(HasSubstr("weights"), HasSubstr("total")));
  EXPECT_THAT(bare.err, HasSubstr("The weights are not here"));
  EXPECT_EQ(temper("train model rows.jsonl").status, 2);
}

TEST_F(Cli, AMemoryLimitChangesThePlanOrStopsTheRunBeforeItStarts) {
  const std::string train =
      "train model rows.jsonl -o run --steps 3 --batch-size 8 --valid 0 --json --overwrite";
  const int64_t roomy = temper(train + " --dry-run").json()["bytes"]["total"];
  const double loss = temper(train).json()["loss"];
  const Outcome limited = temper(train + " --memory-limit '" + std::to_string(roomy / 2000) + " kB'");
  ASSERT_EQ(limited.status, 0) << limited.err;
  EXPECT_NEAR(limited.json()["loss"], loss, 1e-5);
  EXPECT_LE(Json::parse(read("run/run.json"))["plan"]["bytes"]["total"], roomy / 2);

  expect_failure("train model rows.jsonl -o other --memory-limit 0.05MiB",
                 "it would fit with --memory-limit 1MiB");
  EXPECT_FALSE(fs::exists(folder.path() / "other"));
  expect_failure("generate model -p Hi --memory-limit 1k", "--memory-limit allows 1.00 KiB");
  for (const char* size : {"8", "GiB", "-1GiB", "nanG", "8GiBs", "8bits", "1e30G", "''"})
    EXPECT_EQ(temper(std::string("eval model rows.jsonl --memory-limit ") + size).status, 2) << size;
}

TEST_F(Cli, TheProfileCountsEachOpOfAStep) {
  const Json profile =
      temper("bench train model --seq 16 --steps 1 --warmup 0 --profile --json").json().at("profile");
  std::map<std::string, int64_t> calls;
  for (const Json& op : profile.at("ops")) {
    calls[op.at("op")] = op.at("calls");
    EXPECT_GT(op.at("limit_ms"), 0) << op;
  }
  EXPECT_EQ(calls["attention_backward"], 2);
  EXPECT_EQ(calls["adamw"], 1);
}

}  // namespace
}  // namespace temper
