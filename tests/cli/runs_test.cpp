// Runs that survive, and job files.

#include <fmt/format.h>

#include "base/random.h"
#include "base/stopwatch.h"
#include "cli/program.h"

namespace temper {
namespace {

using ::testing::Not;

class Runs : public Cli {
 protected:
  static constexpr const char* kEndless = "train model rows.jsonl -o run --steps 1000000 --valid 0.25 ";

  // Starts an endless run, runs `meanwhile` once `file` is there, and sends `signal`.
  Outcome stop(const std::string& signal, const std::string& options = "",
               const std::string& file = "run/metrics.jsonl", const std::string& meanwhile = ":") const {
    return shell(fmt::format(R"("$T" {}{} & pid=$!
      until [ -s {} ] || ! kill -0 $pid; do sleep 0.01; done; {}; kill -{} $pid; wait $pid)",
                             kEndless, options, file, meanwhile, signal));
  }

  bool has(const std::string& name) const { return fs::exists(folder.path() / name); }
  Json record(const std::string& run = "run") const { return Json::parse(read(run + "/run.json")); }
};

TEST_F(Runs, FiftyKillsAtRandomMomentsNeverLeaveAnUnusableRun) {
  const std::string train =
      "train model rows.jsonl --steps 10 --batch-size 2 --valid 0.25 --eval-every 2 --lr 0.01 --threads 1 ";
  const Stopwatch watch;
  ASSERT_EQ(temper(train + "--save-every 1 -o whole").status, 0);
  double seconds = std::min(watch.seconds(), 0.1);
  const auto expect_whole = [&] {
    for (const std::string file : {"/adapter_model.safetensors", "/best/adapter_model.safetensors"})
      EXPECT_TRUE(read("run" + file) == read("whole" + file)) << file;
    const std::vector<Json> metrics = lines_of(read("run/metrics.jsonl"));
    ASSERT_EQ(metrics.size(), 10);
    for (size_t i = 0; i < metrics.size(); ++i) EXPECT_EQ(metrics[i]["step"], i + 1);
    EXPECT_EQ(shell("find run -name '*.tmp'; rm -r run").out, "");
  };
  Random random(1);
  bool resumed = false;
  for (int kills = 0; kills < 50 || !resumed;) {
    // On a loaded machine, every kill so far may have come before the first checkpoint.
    ASSERT_LT(kills, 100) << "no run resumed";
    if (kills >= 50) seconds *= 1.1;
    const Outcome outcome =
        shell(fmt::format(R"("$T" {} --save-every 1 -o run --resume & sleep {:.4f}; kill -9 $!; wait $!)",
                          train, seconds * static_cast<double>(random.below(1000)) / 1500));
    ASSERT_THAT(outcome.status, ::testing::AnyOf(0, 128 + SIGKILL)) << outcome.err;
    resumed = resumed || outcome.err.find("Resuming after step") != std::string::npos;
    if (outcome.status == 0) expect_whole();
    if (outcome.status != 0) ++kills;
  }
  ASSERT_EQ(temper(train + "-o run --resume").status, 0);
  expect_whole();
}

TEST_F(Runs, ChangedDataModelOrOptionsAreReportedAndTouchNothing) {
  const Outcome stopped = stop("TERM");
  EXPECT_EQ(stopped.status, 130);
  EXPECT_THAT(stopped.last_line(), HasSubstr("--resume"));
  const std::string before = shell("cat run/*.* run/checkpoints/* | cksum").out;
  const std::string resume = std::string(kEndless) + "--resume ";
  expect_failure(kEndless, "--resume to continue it");
  expect_failure(resume + "--lr 0.5 --optimizer adamw8bit",
                 R"(--lr was 0.001 and is now 0.5; --optimizer was "adamw" and is now "adamw8bit")");
  expect_failure(resume + "--quantize int8", R"(--quantize was "none")");
  const auto expect_noticed = [&](const std::string& file, const std::string& changed, const char* message) {
    const std::string original = read(file);
    folder.write(file, changed);
    expect_failure(resume, message);
    folder.write(file, original);
  };
  expect_noticed("rows.jsonl", read("rows.jsonl") + "{\"text\": \"More\"}\n",
                 "the data to train on has changed");
  Json config = Json::parse(read("model/config.json"));
  config["rms_norm_eps"] = 0.1;
  expect_noticed("model/config.json", to_text(config), "configuration has changed");
  std::string weights = read("model/model.safetensors");
  weights[weights.size() / 2] ^= 1;
  expect_noticed("model/model.safetensors", weights, "weights have changed");
  EXPECT_EQ(shell("cat run/*.* run/checkpoints/* | cksum").out, before);
}

TEST_F(Runs, ALackOfRoomLeavesTheLastCheckpointUsableEvenElsewhere) {
  ASSERT_EQ(stop("TERM").status, 130);
  const std::string checkpoint = read("run/checkpoints/last.safetensors");
  const Outcome full = shell(fmt::format("ulimit -f 160; \"$T\" {} --resume --save-every 1", kEndless));
  EXPECT_EQ(full.status, 1);
  EXPECT_THAT(full.last_line(), AllOf(HasSubstr("last.safetensors: cannot write"), HasSubstr("--resume")));
  EXPECT_EQ(shell("ls run/checkpoints").out, "last.safetensors\n");
  EXPECT_TRUE(read("run/checkpoints/last.safetensors") == checkpoint);

  const int64_t step = record()["result"]["steps"];
  const Outcome moved = shell("mkdir new; mv model rows.jsonl run new; cd new; rm run/metrics.jsonl\n" +
                              fmt::format(R"("$T" {} --resume & until [ -s run/metrics.jsonl ] || ! kill -0 $!
                                do sleep 0.01; done; kill $!; wait $!)",
                                          kEndless));
  EXPECT_THAT(moved.err, AllOf(HasSubstr(fmt::format("Resuming after step {} ", step)),
                               HasSubstr("earlier steps are gone"), Not(HasSubstr("cannot be reused"))));
}

TEST_F(Runs, ATemplateThatWritesTheDateResumesOnAnotherDay) {
  folder.write("model/chat_template.jinja",
               "{{ strftime_now('%Y') }}" +
                   Json::parse(read("model/tokenizer_config.json"))["chat_template"].get<std::string>());
  folder.write(
      "chat.jsonl",
      R"({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "No"}]})");
  const std::string train = "train model chat.jsonl -o run --steps 1 --resume";
  ASSERT_EQ(shell("SOURCE_DATE_EPOCH=100000000 \"$T\" " + train).status, 0);
  EXPECT_EQ(shell("unset SOURCE_DATE_EPOCH; \"$T\" " + train).status, 0);
  EXPECT_THAT(shell("SOURCE_DATE_EPOCH=900000000 \"$T\" " + train).err,
              HasSubstr("data to train on has changed"));
}

TEST_F(Runs, TwoProcessesCannotShareARun) {
  const std::string second = R"("$T" train model rows.jsonl -o run --steps 1 )";
  const Outcome outcome = stop("TERM", "", "run/metrics.jsonl",
                               fmt::format("{0} 2>&1; {0} --overwrite 2>&1; {0} --resume 2>&1", second));
  const std::string refusal = "error: run: the run is in use by another process\n";
  EXPECT_EQ(outcome.out, refusal + refusal + refusal);
  EXPECT_EQ(outcome.status, 130);
}

TEST_F(Runs, AnOverwrittenRunStandsUntilItsSuccessorIsDone) {
  ASSERT_EQ(temper("train model rows.jsonl -o run --steps 2 --valid 0.25").status, 0);
  const std::string files = "cat run/adapter* run/run.json run/metrics.jsonl run/best/* | cksum";
  const std::string before = shell(files).out;
  stop("KILL", "--overwrite --save-every 1", "run/checkpoints/last.safetensors");
  EXPECT_EQ(shell(files).out, before);
  expect_failure(std::string(kEndless) + "--resume --seed 1", "--seed was 0");

  ASSERT_EQ(temper("train model rows.jsonl -o run --steps 3 --valid 0 --overwrite").status, 0);
  EXPECT_EQ(lines_of(read("run/metrics.jsonl")).size(), 3);
  EXPECT_EQ(shell("find run -type f ! -name .lock | sort").out,
            "run/adapter_config.json\nrun/adapter_model.safetensors\nrun/metrics.jsonl\nrun/run.json\n");
}

TEST_F(Runs, ALackOfRoomIsFoundBeforeTheFirstStep) {
  const auto train = [&](int blocks, const char* options) {
    return shell(
        fmt::format("ulimit -f {}; \"$T\" train model rows.jsonl -o run --steps 2 {}", blocks, options));
  };
  EXPECT_THAT(train(160, "").last_line(), HasSubstr("last.safetensors: cannot write"));
  EXPECT_THAT(train(40, "--save-every 0").last_line(), HasSubstr("adapter_model.safetensors: cannot write"));
  EXPECT_FALSE(has("run"));
  EXPECT_EQ(train(160, "--save-every 0").status, 0);
}

TEST_F(Runs, AnotherProgramsFilesAreNeverReplaced) {
  const std::string train = "train model rows.jsonl -o run --steps 1 --valid 0.25 --threads 1 ";
  const std::string theirs = "{\"step\": 1, \"loss\": 2.5}\n";
  for (const std::string name :
       {"metrics.jsonl", "metrics.jsonl.new", "run.json", ".lock", "adapter_model.safetensors", "best",
        "best/adapter_config.json", "checkpoints/last.safetensors", "samples/step_000001_1.png"}) {
    make_folders((folder.path() / "run" / name).parent_path());
    folder.write("run/" + name, theirs);
    expect_failure(train + "--overwrite", name + ": this is no part of a Temper run");
    for (const char* option : {"", "--resume"}) EXPECT_EQ(temper(train + option).status, 1) << name << option;
    EXPECT_EQ(read("run/" + name), theirs);
    fs::remove_all(folder.path() / "run");
  }

  // Files under other names stay beside a run, and a run does not make a stranger's file its own.
  shell("mkdir -p run/samples run/best; echo mine | tee run/samples/step_notes run/best/notes");
  for (int i = 0; i < 2; ++i) ASSERT_EQ(temper(train + "--overwrite").status, 0);
  EXPECT_EQ(read("run/samples/step_notes") + read("run/best/notes"), "mine\nmine\n");
  folder.write("run/metrics.jsonl", theirs);
  expect_failure(train + "--overwrite", "metrics.jsonl: this is no part");
}

TEST_F(Runs, ResumingNeverReplacesARunThatHasNoCheckpoint) {
  const std::string train = "train model rows.jsonl -o run --resume --json --steps ";
  const Outcome first = temper(train + "2");
  EXPECT_THAT(first.err, HasSubstr("starts from step 1"));
  const Outcome again = temper(train + "2");
  EXPECT_THAT(again.err, HasSubstr("finished already"));
  EXPECT_EQ(again.json(), first.json());
  expect_failure(train + "3", "--steps was 2 and is now 3");

  // An interrupted run whose checkpoint has been deleted.
  shell("rm -r run/.lock run/checkpoints");
  folder.write(
      "run/run.json",
      R"({"format_version": 1, "temper_version": "0.1.0", "result": {"steps": 2, "interrupted": true}})");
  expect_failure(train + "2", "no checkpoint to resume from");
  expect_failure("train model rows.jsonl -o adapter --resume", "no checkpoint to resume from");
  EXPECT_EQ(temper(train + "2 --overwrite").status, 0);
}

TEST_F(Runs, TheBestAdapterIsKeptBesideTheLast) {
  shell("sed -n 2p rows.jsonl >some.jsonl; sed -n 5p rows.jsonl >rest.jsonl");
  const Json result = temper(
                          "train model some.jsonl -o run --valid rest.jsonl --steps 30 --lr 0.02 "
                          "--eval-every 2 --quantize int8 --json")
                          .json();
  EXPECT_LT(result["best_valid_loss"], result["valid_loss_after"].get<double>() - 0.01);
  const Json losses = record()["result"]["valid_losses"];
  EXPECT_EQ(losses.size(), 15);
  for (const Json& each : losses) EXPECT_GE(each["loss"], result["best_valid_loss"]);
  EXPECT_EQ(record("run/best")["result"]["steps"], result["best_step"]);
  EXPECT_NEAR(temper("eval run/best rest.jsonl --json").json()["loss"], result["best_valid_loss"], 1e-5);
  EXPECT_NEAR(temper("eval run rest.jsonl --json").json()["loss"], result["valid_loss_after"], 1e-5);
}

TEST_F(Runs, SkipsAreShownAndRepeatedSkipsEndTheRun) {
  const Outcome outcome =
      temper("train model rows.jsonl -o run --steps 12 --lr 10 --weight-decay 1000 --schedule constant");
  EXPECT_EQ(outcome.status, 1);
  const std::vector<Json> metrics = lines_of(read("run/metrics.jsonl"));
  for (size_t step = metrics.size() - 2; step <= metrics.size(); ++step) {
    EXPECT_TRUE(metrics[step - 1]["grad_norm"].is_null());
    EXPECT_THAT(outcome.err, HasSubstr(fmt::format("warning: step {} was skipped", step)));
  }
  EXPECT_FALSE(has("run/adapter_config.json"));
}

TEST_F(Runs, AJobFileTrainsAsItsFlagsDoAndFlagsOverrideIt) {
  ASSERT_EQ(temper("train model rows.jsonl -o flags --steps 3 --batch-size 2 --lr 2e-3 --no-shuffle "
                   "--valid rows.jsonl --adapter adapter --optimizer adamw8bit")
                .status,
            0);
  make_folders(folder.path() / "jobs");
  folder.write(
      "jobs/job.yaml",
      "\xEF\xBB\xBF---\r\n# A comment\r\nmodel: ../model\r\ndata: \"../rows.jsonl\"\r\noutput: run\r\n"
      "steps: 3  # few\r\nbatch_size: 2\r\nlr: 2e-3\r\nshuffle: false\r\nvalid: ../rows.jsonl\r\n"
      "adapter: ../adapter\r\noptimizer: adamw8bit\r\ndry-run: No\r\ndevice: cpu\r\njson: on\r\n");
  const Outcome outcome = shell("TEMPER_DEVICE=cuda:99 \"$T\" train jobs/job.yaml");
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(Json::parse(outcome.out)["run"], "jobs/run");
  EXPECT_TRUE(read("jobs/run/adapter_model.safetensors") == read("flags/adapter_model.safetensors"));

  ASSERT_EQ(temper("train --lr 0.5 jobs/job.yaml -o other --epochs 1 --valid 0").status, 0);
  const Json options = record("other")["options"];
  EXPECT_EQ(options["lr"], 0.5);
  EXPECT_EQ(options["steps"], 4);
  EXPECT_EQ(options["shuffle"], false);
}

TEST_F(Runs, AMistakeInAJobFileIsNamedWithItsLine) {
  for (const auto& [lines, message] : std::vector<std::pair<std::string, std::string>>{
           {"bacth_size: 2", "4: unknown key 'bacth_size'; the nearest is 'batch-size'"},
           {"learning_rate: 1", "4: unknown key 'learning_rate'; the nearest is 'lr'"},
           {"lr: fast", "4: lr: wanted a number from 0 to 10, got 'fast'"},
           {"rank: [4, 8]", "4: rank: wanted a whole number"},
           {"schedule: steep", "4: schedule: steep not in"},
           {"memory_limit: 8", "4: memory_limit: wanted a size"},
           {"resume: maybe", "4: resume: wanted true or false, got 'maybe'"},
           {"seed:", "4: 'seed' has no value"},
           {"steps: 1\nepochs: 1", "5: epochs: cannot go with 'steps'"},
           {"max-length: 9\nmax_length: 9", "5: 'max_length' is given twice"},
           {"---\nsteps: 1", "4: wanted one job"},
           {"steps: 1: 2", "4: not valid YAML"}}) {
    folder.write("job.yml", "model: model\ndata: rows.jsonl\noutput: run\n" + lines + "\n");
    const Outcome outcome = temper("train job.yml");
    EXPECT_EQ(outcome.status, 2) << lines;
    EXPECT_THAT(outcome.err, StartsWith("error: job.yml:" + message));
  }
  folder.write("job.yml", "model: model\n");
  EXPECT_THAT(temper("train job.yml").err, HasSubstr("job.yml: 'data' is required"));
  EXPECT_EQ(temper("train model -o run").status, 2);
  expect_failure("train absent.yaml", "absent.yaml: cannot open");
  EXPECT_FALSE(has("run"));
}

TEST_F(Runs, TheExampleJobsAreValid) {
  int jobs = 0;
  for (const auto& entry : fs::directory_iterator(fixture("../../examples"))) {
    if (entry.path().extension() != ".yaml") continue;
    ++jobs;
    std::string text = read_file(entry.path(), kMiB);
    const size_t model = text.find("\nmodel: ") + 1;
    folder.write("job.yaml", text.replace(model, text.find('\n', model) - model, "model: model"));
    const Outcome outcome = temper("train job.yaml rows.jsonl --device cpu --dry-run");
    EXPECT_EQ(outcome.status, 0) << entry.path() << outcome.err;
  }
  EXPECT_EQ(jobs, 3);
}

}  // namespace
}  // namespace temper
