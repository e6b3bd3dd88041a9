// The `temper` program as users and scripts meet it.

#include "cli/program.h"

namespace temper {
namespace {

TEST_F(Cli, TrainWritesARunThatEveryCommandTakes) {
  const Outcome trained =
      temper("train model rows.jsonl -o run --steps 12 --batch-size 4 --lr 1e-2 --valid rows.jsonl --json");
  ASSERT_EQ(trained.status, 0) << trained.err;
  EXPECT_THAT(trained.err,
              ::testing::ContainsRegex("step 12/12  loss [0-9.]+  [0-9]+ tokens/s  [0-9.]+ .iB  0:00 left"));
  const double before = trained.json()["valid_loss_before"];
  const double after = trained.json()["valid_loss_after"];
  EXPECT_LT(after, before - 1);

  const std::vector<Json> metrics = lines_of(read("run/metrics.jsonl"));
  ASSERT_EQ(metrics.size(), 12);
  for (const char* key : {"step", "loss", "grad_norm", "lr", "tokens_per_s"})
    EXPECT_GT(metrics.back().at(key), 0) << key;
  const Json record = Json::parse(read("run/run.json"));
  EXPECT_EQ(record["format_version"], 1);
  EXPECT_EQ(record["options"]["rank"], 16);
  EXPECT_EQ(record["base"]["model"], fs::canonical(folder.path() / "model").string());

  const auto loss_of = [&](const std::string& model) {
    return temper("eval " + model + " rows.jsonl --json").json()["loss"].get<double>();
  };
  EXPECT_NEAR(loss_of("model"), before, 1e-5);
  EXPECT_NEAR(loss_of("run"), after, 1e-5);
  EXPECT_NEAR(loss_of("--adapter run model"), after, 1e-5);
  EXPECT_NE(temper("generate run -p Hi -n 9 --temperature 0").out,
            temper("generate model -p Hi -n 9 --temperature 0").out);
  EXPECT_EQ(temper("tokenize run --json", "Hi").out, temper("tokenize model --json", "Hi").out);

  fs::rename(folder.path() / "model", folder.path() / "moved");
  expect_failure("eval run rows.jsonl", "--adapter run");
}

TEST_F(Cli, ASeedRepeatsARunAndARunIsNotOverwrittenUnasked) {
  const std::string train = "train model rows.jsonl -o run --steps 3 --valid 0.25";
  ASSERT_EQ(temper(train).status, 0);
  const std::string first = read("run/adapter_model.safetensors");
  expect_failure(train, "--overwrite");
  expect_failure("train model rows.jsonl -o model --overwrite", "holds a model");
  ASSERT_EQ(temper(train + " --overwrite").status, 0);
  EXPECT_EQ(read("run/adapter_model.safetensors"), first);
  ASSERT_EQ(temper(train + " --overwrite --seed 1").status, 0);
  EXPECT_NE(read("run/adapter_model.safetensors"), first);
  EXPECT_EQ(lines_of(read("run/metrics.jsonl")).size(), 3);
}

TEST_F(Cli, AnInterruptSavesTheAdapter) {
  const Outcome outcome = shell(R"("$T" train model rows.jsonl -o run --steps 1000000 & pid=$!
    until [ -s run/metrics.jsonl ] || ! kill -0 $pid; do sleep 0.05; done; kill $pid; wait $pid)");
  EXPECT_EQ(outcome.status, 130);
  const Json result = Json::parse(read("run/run.json"))["result"];
  EXPECT_EQ(result["interrupted"], true);
  EXPECT_EQ(result["steps"], lines_of(read("run/metrics.jsonl")).size());
  EXPECT_EQ(temper("eval run rows.jsonl").status, 0);
}

TEST_F(Cli, ARunOutlivesItsStandardError) {
  for (const std::string redirection : {"2>&-", "2>&1 | true"}) {
    shell("rm -rf run; \"$T\" train model rows.jsonl -o run --steps 2 " + redirection);
    EXPECT_EQ(lines_of(read("run/metrics.jsonl")).size(), 2);
    EXPECT_EQ(temper("eval run rows.jsonl").status, 0);
  }
}

TEST_F(Cli, ADivergedRunSavesNothingAndCanBeTriedAgain) {
  expect_failure("train model rows.jsonl -o run --steps 12 --lr 10 --weight-decay 1000 --schedule constant",
                 "lower --lr");
  EXPECT_FALSE(fs::exists(folder.path() / "run/adapter_config.json"));
  EXPECT_EQ(temper("train model rows.jsonl -o run --steps 1").status, 0);
}

TEST_F(Cli, NoAdapterIsPassedOverUnsaid) {
  ASSERT_EQ(temper("train model rows.jsonl -o run --steps 1 --lr 0.01").status, 0);
  const Outcome tuned = temper("eval run rows.jsonl");
  EXPECT_THAT(tuned.err, ::testing::Not(HasSubstr("template")));
  EXPECT_EQ(shell("cp -R model both; cp run/adapter* both; \"$T\" eval both rows.jsonl").out, tuned.out);
  folder.write("run/run.json", R"({"format_version": 99})");
  expect_failure("eval run rows.jsonl", "newer Temper");
}

TEST_F(Cli, BadInputGetsOneLineThatNamesTheFile) {
  expect_failure("train model absent.jsonl -o run", "absent.jsonl");
  expect_failure("eval ./absent rows.jsonl", "absent");
  expect_failure("train model rows.jsonl -o rows.jsonl/run", "is a file");
  expect_failure("eval model rows.jsonl --adapter absent", "absent/adapter_config.json");
  expect_failure("train model rows.jsonl -o run --adapter adapter --rank 8", "rank 4");
  folder.write("broken.jsonl", "{\"text\": \"a\"}\n\n{\"text\": \"b\"\n");
  expect_failure("train model broken.jsonl -o run", "broken.jsonl:3:");
  folder.write("model/model.safetensors", read("model/model.safetensors").substr(0, 20000));
  expect_failure("train model rows.jsonl -o run", "model/model.safetensors");
  folder.write("model/config.json", R"({"model_type": "mamba"})");
  expect_failure("generate model -p Hi", "model/config.json: unknown architecture \"mamba\"");
  EXPECT_FALSE(fs::exists(folder.path() / "run"));
}

TEST_F(Cli, WrongUsageHasStatusTwo) {
  const std::string train = "train model rows.jsonl -o run ";
  for (const std::string& arguments :
       {std::string(), std::string("trian"), std::string("generate model"), std::string("bench"),
        train + "--steps 0", train + "--steps 1.5", train + "--steps 1 --epochs 1", train + "--lr nan",
        train + "--device gpu", train + "--seed -1", train + "--unheard-of", train + "--adapter ''",
        train + "--valid= --json", train + "--valid 5"}) {
    const Outcome outcome = temper(arguments);
    EXPECT_EQ(outcome.status, 2) << arguments;
    EXPECT_THAT(outcome.err, StartsWith("error: "));
  }
  EXPECT_THAT(temper("train --help").out, HasSubstr("--batch-size"));
}

// A random model's tokens are arbitrary bytes, which often stop in the middle of a character.
TEST_F(Cli, StreamedTextIsTheWholeText) {
  const std::string generate = "generate model --raw -p The -n 200 --temperature 2 --seed 5";
  const Json whole = temper(generate + " --json").json();
  EXPECT_GT(whole["ids"].size(), 20);
  EXPECT_EQ(temper(generate).out, whole["text"].get<std::string>() + "\n");
  EXPECT_NE(temper(generate + "1 --json").json()["ids"], whole["ids"]);
}

TEST_F(Cli, ChatRemembersUntilItIsClearedOrFull) {
  const std::string options = " -n 4 --temperature 0 --json";
  const std::vector<Json> replies =
      lines_of(temper("chat model" + options, "Hi\r\n\nHi\n/clear\nHi\n/exit\nHi\n").out);
  ASSERT_EQ(replies.size(), 3);
  EXPECT_EQ(replies[0]["ids"], temper("generate model -p Hi" + options).json()["ids"]);
  EXPECT_GT(replies[1]["prompt_tokens"], replies[0]["prompt_tokens"]);
  EXPECT_EQ(replies[2], replies[0]);

  const int context = replies[0]["prompt_tokens"].get<int>() + 6;
  const Outcome cramped = temper("chat model --context " + std::to_string(context) + options, "Hi\nHi\n");
  EXPECT_EQ(lines_of(cramped.out).at(1)["ids"], replies[0]["ids"]);
  EXPECT_THAT(cramped.err, HasSubstr("forgets"));
}

TEST_F(Cli, PreviewShowsWhatEvalCounts) {
  folder.write(
      "chat.jsonl",
      R"({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "No"}]})");
  EXPECT_THAT(temper("preview model chat.jsonl").out, HasSubstr("⟦No<|im_end|>⟧"));
  EXPECT_EQ(temper("preview model chat.jsonl --json").json()["trained"], Json::array({"No<|im_end|>"}));
  EXPECT_EQ(temper("eval model chat.jsonl --json").json()["tokens"],
            temper("tokenize model --json", "No").json()["ids"].size() + 1);
}

TEST_F(Cli, DevicesDoctorAndBenchReport) {
  const Json devices = temper("devices --json").json();
  EXPECT_EQ(devices["selected"], "cpu");
  EXPECT_GT(devices["devices"].back()["memory_bytes"], 0);
  expect_failure("eval model rows.jsonl --device cuda:99", "cuda:99 is not available");
  const Json doctor = temper("doctor --json").json();
  EXPECT_GT(doctor["passed"], 80);
  EXPECT_EQ(doctor["failed"], Json::array());
  EXPECT_EQ(doctor["times"]["ops"].at(0).at("op"), "matmul nt bf16");
  for (const Json& op : doctor["times"]["ops"]) EXPECT_GT(op.at("limit_ms"), 0) << op;
  EXPECT_GT(temper("doctor --device metal --write-kernels kernels --json").json()["folders"][0]["kernels"],
            80);
  const Json train = temper("bench train model/config.json --batch 2 --seq 16 --json").json();
  for (const char* key : {"tokens_per_s", "peak_gib", "first_step_s"}) EXPECT_GT(train.at(key), 0) << key;
  EXPECT_GT(temper("bench generate model --seq 16 -n 4 --json").json().at("prompt_tokens_per_s"), 0);
}

}  // namespace
}  // namespace temper
