// Ranks as threads. tests/verify/test_mpi.py has whole runs under mpirun.

#include "ranks/ranks.h"

#include <barrier>
#include <cstring>
#include <future>

#include "backend/cpu/cpu_backend.h"
#include "base/json.h"
#include "jobs/train/resuming.h"
#include "jobs/train/train_job.h"
#include "run/run_state.h"
#include "tiny_llama/tiny_llama.h"
#include "train/trainer.h"

namespace temper {
namespace {

struct Switchboard {
  explicit Switchboard(int size) : barrier(size), posted(size) {}

  std::barrier<> barrier;
  std::vector<std::string> posted;
};

class ThreadTransport final : public Transport {
 public:
  ThreadTransport(Switchboard& board, int rank) : board_(board), rank_(rank) {}

  Problem join(Place& place) override {
    place = {rank_, static_cast<int>(board_.posted.size()), 0};
    return nullptr;
  }
  Problem leave() override { return nullptr; }
  Problem poll(bool& finished) override {
    finished = true;
    return nullptr;
  }

  Problem start_gather(const void* own, void* all, int bytes) override {
    auto* next = static_cast<char*>(all);
    for (const std::string& each : swap(own, bytes)) next = std::copy(each.begin(), each.end(), next);
    return nullptr;
  }

  Problem start_broadcast(void* data, int bytes, int root) override {
    const std::vector<std::string> all = swap(data, bytes);
    if (rank_ != root) std::memcpy(data, all[root].data(), bytes);
    return nullptr;
  }

  Problem start_sum(const float* own, float* sums, int count) override {
    const std::vector<std::string> all = swap(own, count * sizeof(float));
    std::fill_n(sums, count, 0.0F);
    for (const std::string& each : all) {
      for (int i = 0; i < count; ++i) sums[i] += reinterpret_cast<const float*>(each.data())[i];
    }
    return nullptr;
  }

 private:
  std::vector<std::string> swap(const void* own, size_t bytes) {
    board_.posted[rank_].assign(static_cast<const char*>(own), bytes);
    board_.barrier.arrive_and_wait();
    std::vector<std::string> all = board_.posted;
    board_.barrier.arrive_and_wait();
    for (const std::string& each : all) EXPECT_EQ(each.size(), bytes);
    return all;
  }

  Switchboard& board_;
  int rank_;
};

// What each rank has thrown, or "".
std::vector<std::string> on_threads(int size, const std::function<void(Ranks&)>& work) {
  Switchboard board(size);
  std::vector<std::string> errors(size);
  const auto run = [&](int rank) {
    Ranks ranks(std::make_unique<ThreadTransport>(board, rank));
    std::optional<Error> error;
    try {
      work(ranks);
    } catch (const std::exception& thrown) {
      error = as_error(thrown);
    }
    try {
      ranks.leave(error);
    } catch (const RankFailed& thrown) {
      error = as_error(thrown);
    }
    errors[rank] = error ? error->what() : "";
  };
  std::vector<std::future<void>> threads(size);
  for (int rank = 0; rank < size; ++rank) threads[rank] = std::async(std::launch::async, run, rank);
  for (std::future<void>& thread : threads) thread.get();
  return errors;
}

TEST(Ranks, ExchangeTextsAndTensorsOfAnySize) {
  const auto errors = on_threads(3, [](Ranks& ranks) {
    EXPECT_THAT(ranks.gather(std::string(ranks.rank() * 2, 'a')), ElementsAre("", "aa", "aaaa"));
    std::string text = ranks.leads() ? std::string("a\0b", 3) : "something longer";
    ranks.share(text);
    EXPECT_EQ(text, std::string("a\0b", 3));
    TensorMap tensors{{"own", HostTensor::from_floats({9}, {1})}};
    if (ranks.leads())
      tensors = {{"a", HostTensor::from_floats({1, 2}, {2, 1})}, {"empty", {DType::kU8, {0}}}};
    ranks.share(tensors);
    ASSERT_EQ(tensors.size(), 2);
    EXPECT_THAT(tensors.at("a").to_floats(), ElementsAre(1, 2));
    EXPECT_THAT(tensors.at("a").shape, ElementsAre(2, 1));
    EXPECT_EQ(tensors.at("empty").type, DType::kU8);
  });
  EXPECT_THAT(errors, ElementsAre("", "", ""));
}

TEST(Ranks, AFailureBeforeAnyExchangeOrAfterTheLastReachesRank0) {
  for (int point = 0; point <= 4; ++point) {
    const auto errors = on_threads(3, [&](Ranks& ranks) {
      int passed = 0;
      const auto pass = [&] {
        if (passed++ == point && ranks.rank() == 2) fail("out of luck");
      };
      std::vector<float> values(5);
      std::string text = "text";
      pass(), ranks.sum(1.0);
      pass(), ranks.sum(values);
      pass(), ranks.share(text);
      pass(), ranks.gather(text);
      pass();
    });
    EXPECT_EQ(errors[0], "rank 2: out of luck") << point;
  }
}

TEST(Ranks, NoneWaitsForOneThatHasLeftOrIsOutOfStep) {
  const auto leave_early = [](Ranks& ranks) {
    if (!ranks.leads()) ranks.sum(1.0);
  };
  EXPECT_THAT(on_threads(2, leave_early), ElementsAre("", "another rank has stopped"));
  const auto differ = [](Ranks& ranks) {
    std::vector<float> values(ranks.rank() + 1);
    ranks.sum(values);
  };
  EXPECT_THAT(on_threads(2, differ), ::testing::Each(HasSubstr("does not hold")));
}

TEST(Ranks, AnErrorKeepsItsCode) {
  std::optional<ErrorCode> code;
  on_threads(2, [&](Ranks& ranks) {
    if (!ranks.leads()) throw std::bad_alloc();
    try {
      ranks.sum(1.0);
    } catch (const RankFailed& failure) {
      code = failure.code();
    }
  });
  EXPECT_EQ(code, ErrorCode::kOutOfMemory);
}

TEST(Ranks, Rank0PrintsEachWarningOfTheOthersOnce) {
  ::testing::internal::CaptureStderr();
  on_threads(3, [](Ranks& ranks) {
    EXPECT_EQ(ranks.shows(LogLevel::kWarning, "of all"), ranks.leads());
    if (!ranks.leads())
      ranks.shows(LogLevel::kWarning, "slow kernel"), ranks.shows(LogLevel::kInfo, "Device: cuda:1");
    ranks.relay_warnings();
  });
  EXPECT_EQ(::testing::internal::GetCapturedStderr(), "warning: rank 1: slow kernel\n");
}

TEST(Ranks, WorkIsSharedByItsCost) {
  const std::vector<int64_t> costs{1, 9, 3, 3, 3};
  EXPECT_THAT(assign_to_ranks(costs, 1), ElementsAre(0, 0, 0, 0, 0));
  EXPECT_THAT(assign_to_ranks(costs, 2), ElementsAre(0, 0, 1, 1, 1));
  EXPECT_THAT(assign_to_ranks(costs, 7), ElementsAre(4, 0, 1, 2, 3));
}

// Of nine ranks, one has none of the eight rows.
TEST(Ranks, TheirSharesAddUpToPeftsGradients) {
  for (const int size : {2, 9}) {
    std::vector<std::unique_ptr<TinyLlama>> models(size);
    for (auto& model : models) model = std::make_unique<TinyLlama>(open_cpu(1));
    const auto errors = on_threads(size, [&](Ranks& ranks) {
      const TinyLlama& t = *models[ranks.rank()];
      const Loss loss = SftTrainer(*t.model, t.plan(), {}, ranks).add_gradients(t.rows);
      EXPECT_NEAR(loss.mean(), t.expected("loss")[0], 1e-5);
      for (const auto& [key, gradient] : t.model->adapter().read(&nn::Parameter::grad).tensors) {
        std::vector<float> values = gradient.to_floats();
        ranks.sum(values);
        EXPECT_LT(relative_error(values, t.expected(key)), 1e-5) << key;
      }
    });
    EXPECT_THAT(errors, ::testing::Each(""));
  }
}

TEST(Ranks, Rank0SavesWhenAnothersDeviceFails) {
  const TemporaryFolder folder;
  const ScopedEnvironment date("SOURCE_DATE_EPOCH", "0");  // or two threads would add it at once
  const auto train_rank = [&](Ranks& ranks) {
    TrainOptions options{.model = tiny("model"), .data = tiny("rows.jsonl"), .output = folder.path()};
    options.steps = 9;
    options.batch_size = 4;
    options.device.device = "cpu";
    options.ranks = &ranks;
    train(options, [&](const DeviceOptions&) {
      std::unique_ptr<Backend> backend = open_cpu(1);
      backend->observe([&](const ops::Op& op, const std::function<void()>& run) {
        const auto* update = std::get_if<ops::AdamW>(&op);
        if (update != nullptr && update->step == 4 && !ranks.leads()) fail("the GPU is gone");
        run();
      });
      return backend;
    });
  };
  // In a process of its own, since two runs in one leave its signal handlers behind.
  const auto both = [&] {
    fmt::print(stderr, "{}\n", on_threads(2, train_rank)[0]);
    _exit(0);
  };
  EXPECT_EXIT(
      both(), ::testing::ExitedWithCode(0),
      "rank 1: the GPU is gone; the same command with --resume continues from the checkpoint of step 4");
  const Path checkpoint = folder.path() / "checkpoints/last.safetensors";
  EXPECT_EQ(run_state_of(read_safetensors(checkpoint), checkpoint).progress.step, 4);
}

TEST(Ranks, MayKeepFilesInOtherPlacesButNotHaveAnotherVersion) {
  const auto record = [](const char* version, const char* file) {
    return RunRecord(
        {{"temper_version", version}, {"options", {{"valid", file}}}, {"data", {{"file", file}}}}, "run");
  };
  EXPECT_THAT(changes_between(record("1", "/a"), record("1", "/b"), true), ElementsAre());
  EXPECT_THAT(changes_between(record("1", "/a"), record("2", "/a"), true),
              ElementsAre(R"(Temper's version is "2" here and "1" on rank 0)"));
  EXPECT_THAT(changes_between(record("1", "/a"), record("2", "/a")), ElementsAre());
}

}  // namespace
}  // namespace temper
