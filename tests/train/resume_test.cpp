// Whole runs that are stopped at a chosen step. tests/cli/runs_test.cpp has what needs the real program.

#include <sys/resource.h>

#include <csignal>
#include <sstream>

#include "backend/cpu/cpu_backend.h"
#include "base/error.h"
#include "jobs/train/train_job.h"
#include "jobs/train/train_setup.h"
#include "options/job_file.h"
#include "run/run_state.h"
#include "train/small_model.h"

namespace temper {
namespace {

namespace fs = std::filesystem;

using OnUpdate = std::function<void(Backend&, const ops::AdamW&)>;

// The CPU, calling `hook` before each update of the optimiser.
DeviceOpener cpu_with(const OnUpdate& hook = nullptr) {
  return [hook](const DeviceOptions&) {
    std::unique_ptr<Backend> backend = open_cpu(1);
    backend->observe([hook, device = backend.get()](const ops::Op& op, const std::function<void()>& run) {
      if (const auto* update = std::get_if<ops::AdamW>(&op); update != nullptr && hook)
        hook(*device, *update);
      run();
    });
    return backend;
  };
}

DeviceOpener signal_in_step(int64_t step, int signal) {
  return cpu_with([=](Backend&, const ops::AdamW& update) {
    if (update.step == step) std::raise(signal);
  });
}

class Resume : public ::testing::Test {
 protected:
  // Six rows to train on, in shuffled epochs of two steps.
  Resume() {
    options.model = fixture("tiny_llama/model").string();
    options.data = fixture("tiny_llama/rows.jsonl").string();
    options.valid = "0.25";
    options.steps = 20;
    options.batch_size = 4;
    options.learning_rate = 1e-2;
    options.save_every = 7;
    options.eval_every = 3;
    options.rank = 3;
  }

  TrainResult run(const std::string& name, const DeviceOpener& device = cpu_with()) {
    options.output = (folder.path() / name).string();
    return train(options, device);
  }

  TrainResult resume(const DeviceOpener& device = cpu_with()) {
    options.resume = true;
    const TrainResult result = run("broken", device);
    options.resume = false;
    return result;
  }

  std::string read(const std::string& name) const { return read_file(folder.path() / name, kMiB); }
  Path checkpoint() const { return folder.path() / "broken/checkpoints/last.safetensors"; }

  std::vector<Json> metrics_of(const std::string& run) const {
    std::vector<Json> lines;
    std::istringstream text(read(run + "/metrics.jsonl"));
    for (std::string line; std::getline(text, line);)
      lines.emplace_back(Json::parse(line)).erase("tokens_per_s");
    return lines;
  }

  void expect_same_runs() const {
    for (const std::string file : {"/adapter_model.safetensors", "/best/adapter_model.safetensors",
                                   "/adapter_config.json", "/best/run.json"})
      EXPECT_TRUE(read("broken" + file) == read("whole" + file)) << file;
    EXPECT_EQ(metrics_of("broken"), metrics_of("whole"));
    const auto record = [&](const std::string& run) {
      Json json = Json::parse(read(run + "/run.json"));
      json["result"].erase("peak_bytes");
      return json;
    };
    EXPECT_EQ(record("broken"), record("whole"));
  }

  // The contents of each file of a run, by name.
  std::map<std::string, std::string> files_of(const std::string& run) const {
    std::map<std::string, std::string> files;
    for (const auto& entry : fs::recursive_directory_iterator(folder.path() / run)) {
      if (entry.is_regular_file() && entry.path().filename() != ".lock")
        files[entry.path().lexically_relative(folder.path() / run).string()] = read_file(entry.path(), kMiB);
    }
    return files;
  }

  // Puts another run in "broken", with images as an image run has, and gives its files.
  std::map<std::string, std::string> write_old_run(const DeviceOpener& device = cpu_with()) {
    options.seed = 5;
    run("broken", device);
    options.seed = 0;
    make_folders(folder.path() / "broken/samples");
    folder.write("broken/samples/step_000002_1.png", "image");
    return files_of("broken");
  }

  void expect_only_new_run() const {
    expect_same_runs();
    const auto names = [&](const char* run) {
      std::set<std::string> all;
      for (const auto& [name, contents] : files_of(run)) all.insert(name);
      return all;
    };
    EXPECT_EQ(names("broken"), names("whole"));
    EXPECT_FALSE(fs::exists(folder.path() / "broken/new_run"));
  }

  TemporaryFolder folder;
  TrainOptions options;
};

TEST_F(Resume, ARunOfTheFirstReleaseGoesOnWhereItsRowsReadOtherwiseToday) {
  options.data = folder.write("rows.jsonl", read_file(options.data, kMiB)).string();
  run("broken", signal_in_step(9, SIGINT));
  const auto store_with = [&](const Json& changes) {
    RunState state = run_state_of(read_safetensors(checkpoint()), checkpoint());
    state.record["data"].merge_patch(changes);
    write_run_state(checkpoint(), state);
  };
  const auto date_rows = [&](int hours) {
    fs::last_write_time(options.data, fs::file_time_type::clock::now() + std::chrono::hours(hours));
  };
  date_rows(-1);
  store_with({{"fingerprint", "other"}, {"valid_fingerprint", "other"}});
  EXPECT_THAT(error_of([&] { resume(); }), HasSubstr("the data to train on has changed"));
  store_with({{"equal_rows_together", nullptr}});
  date_rows(1);
  EXPECT_THAT(error_of([&] { resume(); }), HasSubstr("the data to train on has changed"));
  date_rows(-1);
  EXPECT_EQ(resume().steps, 20);
  run("whole");
  EXPECT_TRUE(read("broken/adapter_model.safetensors") == read("whole/adapter_model.safetensors"));
}

TEST_F(Resume, TwentyStepsEqualSevenAKillAndAResume) {
  for (const bool eight_bit : {false, true}) {
    options.plan.eight_bit_moments = options.train_embeddings = eight_bit;
    options.dropout = 0.1;
    run("whole");
    // Two more steps reach the metrics, but no checkpoint.
    EXPECT_EXIT(run("broken", signal_in_step(10, SIGKILL)), ::testing::KilledBySignal(SIGKILL), "");
    ASSERT_EQ(metrics_of("broken").size(), 9);
    int updates = 0;
    resume(cpu_with([&](Backend&, const ops::AdamW&) { ++updates; }));
    EXPECT_EQ(updates, 13);
    expect_same_runs();
    for (const char* name : {"whole", "broken"}) fs::remove_all(folder.path() / name);
  }
}

TEST_F(Resume, SharedPrefixesGoOnBitForBit) {
  std::string rows;
  for (int i = 0; i < 8; ++i)
    rows += to_text({{"text", fmt::format("Once upon a time there were {} cats", 7 * i)}}) + "\n";
  options.data = folder.write("rows.jsonl", rows).string();
  options.dropout = 0.1;
  run("whole");
  const Json first = metrics_of("whole").front();
  EXPECT_LT(first.at("computed_tokens").get<double>(), 0.7 * first.at("tokens").get<double>());
  run("broken", signal_in_step(10, SIGINT));
  resume();
  expect_same_runs();
}

// Step 9's evaluation and the last one are both cut short.
TEST_F(Resume, InterruptsChangeNothingAndAFinishedRunDropsItsCheckpoint) {
  options.save_every.reset();
  run("whole");
  EXPECT_EQ(run("broken", signal_in_step(9, SIGTERM)).steps, 9);
  EXPECT_TRUE(resume(signal_in_step(20, SIGINT)).interrupted);
  EXPECT_FALSE(resume().interrupted);
  expect_same_runs();
  EXPECT_FALSE(fs::exists(checkpoint()));
  EXPECT_EQ(resume(signal_in_step(1, SIGTERM)).steps, 20);
}

TEST_F(Resume, SkippedStepsStaySkippedAndCountedAcrossAResume) {
  int step = 0;
  std::set<int> spoiled{6, 7};
  int stop = 0;
  const DeviceOpener device = cpu_with([&](Backend& backend, const ops::AdamW& update) {
    if (spoiled.contains(++step)) backend.write(update.norm_squared, std::vector<float>{NAN});
    if (step == stop) std::raise(SIGTERM);
  });
  EXPECT_EQ(run("whole", device).skipped_steps, 2);
  step = 0;
  stop = 7;
  run("broken", device);
  spoiled.insert(8);
  EXPECT_THAT(error_of([&] { resume(device); }),
              AllOf(HasSubstr("step 8 is not finite"), ::testing::Not(HasSubstr("--resume"))));
  resume();
  expect_same_runs();
}

TEST_F(Resume, ADeviceErrorNamesResumeOnceThereIsACheckpoint) {
  const auto failing_in = [](int64_t step) {
    return cpu_with([=](Backend&, const ops::AdamW& update) {
      if (update.step == step) fail("the GPU was reset");
    });
  };
  options.save_every.reset();
  run("whole");
  EXPECT_EQ(error_of([&] { run("broken", failing_in(5)); }), "the GPU was reset");
  options.save_seconds = 0;
  EXPECT_THAT(
      error_of([&] { run("broken", failing_in(5)); }),
      AllOf(HasSubstr("the GPU was reset"), HasSubstr("--resume continues from the checkpoint of step 4")));
  resume();
  expect_same_runs();
}

TEST_F(Resume, AnOverwrittenRunIsWholeUntilTheNewOneIsDone) {
  options.overwrite = true;
  // The old run keeps a checkpoint in the first round only.
  for (const std::optional<int64_t> save_every : {std::optional<int64_t>(7), {}}) {
    options.save_every = save_every;
    run("whole");
    const auto old = write_old_run();
    const auto expect_old_run = [&] { EXPECT_THAT(files_of("broken"), ::testing::IsSupersetOf(old)); };
    EXPECT_EXIT(run("broken", signal_in_step(2, SIGKILL)), ::testing::KilledBySignal(SIGKILL), "");
    expect_old_run();
    EXPECT_EQ(resume(signal_in_step(4, SIGINT)).steps, 4);
    expect_old_run();
    EXPECT_EQ(read_adapter(folder.path() / "broken/new_run").rank, 3);
    EXPECT_THAT(error_of([&] { resume(cpu_with([](Backend&, const ops::AdamW&) { fail("reset"); })); }),
                HasSubstr("checkpoint of step 4"));
    expect_old_run();
    resume();
    expect_only_new_run();
    for (const char* name : {"whole", "broken"}) fs::remove_all(folder.path() / name);
  }
}

TEST_F(Resume, AStoppedRunCanBeResumedAfterItsSuccessorFailed) {
  run("whole");
  run("broken", signal_in_step(9, SIGTERM));
  options.overwrite = true;
  options.seed = 5;
  error_of([&] { run("broken", cpu_with([](Backend&, const ops::AdamW&) { fail("reset"); })); });
  options.overwrite = false;
  options.seed = 0;
  resume();
  expect_only_new_run();
}

TEST_F(Resume, ARunThatWasKilledWhileItTookAnothersPlaceGetsThere) {
  run("whole");
  const Path broken = folder.path() / "broken";
  for (const bool weights_have_moved : {false, true}) {
    write_old_run();
    fs::copy(folder.path() / "whole", broken / "new_run", fs::copy_options::recursive);
    fs::remove(broken / "new_run/.lock");
    fs::rename(broken / "new_run/metrics.jsonl", broken / "metrics.jsonl.new");
    if (weights_have_moved) {
      fs::remove_all(broken / "samples");
      fs::rename(broken / "new_run" / kAdapterWeightsFile, broken / kAdapterWeightsFile);
    }
    EXPECT_EQ(resume(signal_in_step(1, SIGTERM)).steps, 20);
    expect_only_new_run();
    fs::remove_all(broken);
  }
}

TEST_F(Resume, ADiskThatFillsUpLeavesTheLastCheckpointUsable) {
  run("whole");
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  options.on_step = [&](const Json& metrics) {
    const rlimit small{20000, usual.rlim_max};
    if (metrics["step"] == 14) setrlimit(RLIMIT_FSIZE, &small);
  };
  const std::string error = error_of([&] { run("broken"); });
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);
  EXPECT_THAT(error, AllOf(HasSubstr("last.safetensors: cannot write"), HasSubstr("checkpoint of step 7")));
  options.on_step = nullptr;
  resume();
  expect_only_new_run();
}

TEST_F(Resume, ADiskWithoutRoomForAllThatARunWritesIsRefused) {
  options.output = (folder.path() / "absent/run").string();
  const RunFolder run(options.output, {});
  const auto free = static_cast<int64_t>(fs::space(folder.path()).available);
  // Two checkpoints of four adapters' size each.
  const RunShape shape{.held_out_items = 1, .adapter_bytes = free / 5};
  EXPECT_THAT(error_of([&] { check_disk_space(run, options, shape, 0); }), HasSubstr("--save-every 0"));
  options.save_every = 0;
  check_disk_space(run, options, shape, 0);
  EXPECT_THAT(
      error_of([&] { check_disk_space(run, options, {.held_out_items = 1, .adapter_bytes = free}, 0); }),
      ::testing::EndsWith("choose another output"));
}

TEST_F(Resume, ACheckpointKeepsAnObjectivesHeldOutMetrics) {
  const Path file = folder.path() / "state.safetensors";
  write_run_state(file, {.progress = {.valid_losses = {{3, 0.5, {{"margin", 2}, {"accuracy", 0.75}}}}}});
  EXPECT_EQ(to_text(to_json(run_state_of(read_safetensors(file), file).progress.valid_losses)),
            to_text(Json::parse(R"([{"step": 3, "loss": 0.5, "margin": 2.0, "accuracy": 0.75}])")));
}

TEST_F(Resume, ACheckpointDoesNotGrowWithTheSteps) {
  options.eval_every = 0;
  run("broken", signal_in_step(2, SIGTERM));
  const uintmax_t early = fs::file_size(checkpoint());
  resume(signal_in_step(19, SIGTERM));
  EXPECT_LT(fs::file_size(checkpoint()), early + 64);
}

TEST_F(Resume, TheStoredPlanIsReusedThoughABetterOneNowFits) {
  options.plan.micro_batch_tokens = 48;
  options.plan.recompute = true;
  run("whole");
  run("broken", signal_in_step(7, SIGTERM));
  options.plan = {};
  resume();
  expect_same_runs();
  run("free");
  EXPECT_NE(Json::parse(read("free/run.json"))["plan"], Json::parse(read("whole/run.json"))["plan"]);
}

TEST_F(Resume, AnotherDeviceOrPlanIsAnnouncedAndTheRunGoesOn) {
  const double whole = *run("whole").valid_loss_after;
  const auto warning_of = [&](const DeviceOpener& device) {
    fs::remove_all(folder.path() / "broken");
    const PlanOptions wanted = std::exchange(options.plan, {});
    run("broken", signal_in_step(18, SIGTERM));
    options.plan = wanted;
    ::testing::internal::CaptureStderr();
    EXPECT_NEAR(*resume(device).valid_loss_after, whole, 1e-3);
    return ::testing::internal::GetCapturedStderr();
  };
  EXPECT_THAT(warning_of([](const DeviceOptions&) { return std::make_unique<PretendGpu>(); }),
              AllOf(HasSubstr("plan cannot be reused (device was"), HasSubstr("is now \"pretend\"")));
  options.plan.recompute = true;
  EXPECT_THAT(warning_of(cpu_with()), HasSubstr("against --recompute"));
  options.plan = {.memory_limit =
                      Json::parse(read("whole/run.json"))["plan"]["bytes"]["total"].get<int64_t>() - 1};
  EXPECT_THAT(warning_of(cpu_with()), HasSubstr("and there is room for"));
}

TEST_F(Resume, AStartingAdapterKeepsItsScale) {
  fs::copy(fixture("tiny_llama/adapter"), folder.path() / "start");
  Json config = Json::parse(read("start/adapter_config.json"));
  config["use_rslora"] = true;
  folder.write("start/adapter_config.json", to_text(config));
  options.adapter = (folder.path() / "start").string();
  options.rank.reset();
  run("whole");
  run("broken", signal_in_step(7, SIGTERM));
  fs::copy(folder.path() / "broken", folder.path() / "other", fs::copy_options::recursive);
  resume();
  expect_same_runs();
  EXPECT_TRUE(read_adapter(folder.path() / "broken/best").rank_stabilised);

  config["use_rslora"] = false;
  folder.write("start/adapter_config.json", to_text(config));
  options.resume = true;
  EXPECT_THAT(error_of([&] { run("other"); }), HasSubstr("the adapter to start from has changed"));
}

TEST_F(Resume, ATensorThatACheckpointLacksOrHasTooManyIsNamed) {
  run("broken", signal_in_step(2, SIGTERM));
  const RunState sound = run_state_of(read_safetensors(checkpoint()), checkpoint());
  const std::string key = adapter_key("model.layers.1.mlp.up_proj", 'B');
  const auto error_after = [&](const std::function<void(RunState&)>& change) {
    RunState state = sound;
    change(state);
    write_run_state(checkpoint(), state);
    return error_of([&] { resume(); });
  };
  EXPECT_THAT(error_after([&](RunState& state) { state.trained.erase(key); }), HasSubstr(key));
  EXPECT_THAT(error_after([&](RunState& state) { state.optimizer.erase("second/" + key); }), HasSubstr(key));
  EXPECT_THAT(error_after([&](RunState& state) { state.trained["stray"] = state.trained[key]; }),
              HasSubstr("stray"));
}

TEST_F(Resume, ADamagedOrNewerCheckpointIsRefused) {
  run("broken", signal_in_step(2, SIGTERM));
  const std::string sound = read_file(checkpoint(), kMiB);
  const auto error_with = [&](const std::string& bytes) {
    write_file(checkpoint(), bytes);
    return error_of([&] { resume(); });
  };
  std::string changed = sound;
  changed[changed.size() * 2 / 3] ^= 1;
  EXPECT_THAT(error_with(changed), HasSubstr("last.safetensors: the checkpoint is damaged"));
  EXPECT_THAT(error_with(sound.substr(0, sound.size() - 9)), HasSubstr("last.safetensors"));
  changed = sound;
  changed[changed.find(':', changed.find("checkpoint_version")) + 1] = '9';
  EXPECT_THAT(error_with(changed), HasSubstr("a newer Temper wrote this checkpoint"));
  EXPECT_THAT(error_with(read("broken/adapter_model.safetensors")), HasSubstr("not a run's checkpoint"));
}

// These files are never made again: a release that cannot continue them has broken its users' runs.
TEST_F(Resume, CheckpointsOfEveryVersionContinue) {
  options.steps = 13;
  options.rank = 1;
  for (const std::string kind : {"1_adamw", "1_adamw8bit", "2_adamw", "2_adamw8bit"}) {
    options.plan.eight_bit_moments = kind.ends_with("8bit");
    run("whole");
    make_folders(checkpoint().parent_path());
    fs::copy(fixture("checkpoints/version_" + kind + ".safetensors"), checkpoint());
    int updates = 0;
    resume(cpu_with([&](Backend&, const ops::AdamW&) { ++updates; }));
    EXPECT_EQ(updates, 6);
    EXPECT_EQ(metrics_of("broken").size(), kind.starts_with("1") ? 13 : 6);  // version 1 holds the metrics
    const auto values = [&](const char* name) {
      std::vector<float> all;
      for (const auto& [key, tensor] : read_adapter(folder.path() / name).tensors) {
        for (const float value : tensor.to_floats()) all.push_back(value);
      }
      fs::remove_all(folder.path() / name);
      return all;
    };
    EXPECT_LT(relative_error(values("broken"), values("whole")), 5e-3) << kind;  // another CPU rounded them
  }
}

#if __has_include(<rapidcheck.h>)
TEST(JobFile, AnyTextGivesSettingsOrOneLineThatNamesTheFile) {
  const std::vector<std::string> pieces{"lr", "a_b", ": ", ":",  "\n", "\r\n", "  ", "- ", ",",  "[",   "]",
                                        "{",  "}",   "&a", "*a", "\"", "'",    "#",  "|",  "? ", "---", "\t"};
  EXPECT_TRUE(rc::check([&] {
    std::string text = *rc::gen::element<std::string>("", "rank: 1\n");
    for (const std::string& piece : *rc::gen::container<std::vector<std::string>>(rc::gen::elementOf(pieces)))
      text += piece;
    try {
      for (const JobSetting& setting : parse_job(text, "job.yaml"))
        RC_ASSERT(setting.place.starts_with("job.yaml:"));
    } catch (const UsageError& error) {
      const std::string message = error.what();
      RC_ASSERT(message.starts_with("job.yaml:") && message.find('\n') == std::string::npos);
    }
  }));
}
#endif

}  // namespace
}  // namespace temper
