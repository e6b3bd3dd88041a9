#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "formats/safetensors.h"
#include "ranks/transport.h"

namespace temper {

// A rank has been interrupted, or has left for another reason than an error.
class RanksStopped : public Error {
 public:
  RanksStopped() : Error("another rank has stopped") {}
};

// Another rank, or MPI itself, has failed; this rank is sound. The code is that of the other rank's error.
class RankFailed : public Error {
 public:
  explicit RankFailed(const Error& error) : Error(error) {}
};

// The processes that train one model together. All make the same exchanges in the same order.
//
// Each exchange starts with a meeting: an all-gather in which every rank names the exchange that it expects.
// A rank that is interrupted, fails or is done says so at a meeting too. The other ranks' exchange then
// throws RanksStopped or RankFailed, so no rank waits for one that will not come.
class Ranks {
 public:
  Ranks() = default;  // a single rank, whose exchanges change nothing and never throw
  explicit Ranks(std::unique_ptr<Transport> transport);

  static Ranks& alone();

  int rank() const { return place_.rank; }
  int size() const { return place_.size; }
  int machine() const { return place_.machine; }
  bool leads() const { return rank() == 0; }
  bool are_several() const { return size() > 1; }

  // Sums have the same bits on every rank.
  double sum(double value);
  void sum(std::vector<float>& values);
  // Broadcasts from rank 0.
  void share(std::string& text);
  void share(TensorMap& tensors);
  // All-gather: each rank's text, in the order of the ranks.
  std::vector<std::string> gather(const std::string& text);

  // Work that waits for other ranks by other means than exchanges, as a GPU's all-reduce does.
  struct Watched {
    std::function<void()> work;            // makes no exchange
    std::function<std::string()> problem;  // with those means; empty if there is none
    std::function<void()> release;         // ends the waits for good. It may be called again
  };
  // An exchange that runs `work`, while a second thread keeps meeting the other ranks and calls the other
  // two. So `work` is released, wherever it waits, when any rank stops, fails or has a problem. Gives the
  // first problem, the same on every rank, or nothing once all have done their work.
  std::optional<Error> watch(const Watched& watched);
  bool can_watch() const { return place_.any_thread; }

  // Call during long work between exchanges. Does nothing on a single rank.
  void stop_if_interrupted();
  // `save` is called before an interrupted rank waits for the others. They may be dead, and the launcher is
  // about to kill this one too.
  void before_interrupted_wait(std::function<void()> save) { save_ = std::move(save); }

  // A LogFilter: only rank 0 prints. It prints the other ranks' warnings in relay_warnings(), an exchange.
  bool shows(LogLevel level, std::string_view message);
  void relay_warnings();

  // The last call, with this rank's error if it had one. It returns once every rank has made it. RankFailed
  // means that the others could not be told, or on rank 0 that one has failed since the last exchange.
  void leave(const std::optional<Error>& error = std::nullopt);

 private:
  enum class Purpose : int64_t { kSumOne, kSumMany, kShare, kGather, kWatch, kStop, kFail };

  struct Word {
    Purpose purpose;
    int64_t count = 0;
    double value = 0;
  };

  std::vector<Word> meet(Word own);
  std::optional<Error> keep_meeting(const Watched& watched, const std::shared_future<bool>& succeeded);
  std::vector<Word> gather_words(const Word& own);
  std::optional<Error> first_failure(const std::vector<Word>& words, std::string own);
  void broadcast(void* data, int64_t bytes, int root);
  void await(Transport::Problem started, bool may_sleep);
  void check(Transport::Problem problem);

  std::unique_ptr<Transport> transport_;
  Transport::Place place_;
  std::function<void()> save_;
  bool ended_ = false;                  // a meeting has shown every rank that the job is over
  std::optional<Error> breakage_;       // of MPI itself
  bool watching_ = false;               // the second thread has the transport
  std::atomic<bool> given_up_ = false;  // by that thread
  std::set<std::string> warnings_;
  std::vector<float> sums_;
};

// A rank for each of some pieces of work, so that all ranks have about as much to do.
std::vector<int> assign_to_ranks(std::span<const int64_t> costs, int ranks);

// Whether this process is one of several that are to share their work.
bool is_one_of_ranks();

// Runs `work` in each process that mpirun or the like has started, or else in this one alone. Only rank 0
// logs, and only it gives the status or throws, for whichever rank failed: a launcher ends the job as soon as
// one process fails, which would cut its report short.
int run_on_ranks(const std::function<int(Ranks&)>& work);

}  // namespace temper
