#include "jobs/train/joining.h"

#include <atomic>

#include "backend/devices/devices.h"
#include "base/files.h"
#include "base/stopwatch.h"

namespace temper {
namespace {

constexpr int kLongestJoinSeconds = 120;  // NCCL may wait for ever on the wrong network interface
constexpr int64_t kTrialValues = 1 << 18;

// The first rank's that has one.
std::optional<Error> first_obstacle(Ranks& ranks, const std::string& own) {
  const std::vector<std::string> all = ranks.gather(own);
  for (size_t i = 0; i < all.size(); ++i) {
    if (!all[i].empty()) return Error(fmt::format("rank {}: {}", i, all[i]));
  }
  return std::nullopt;
}

// Small whole numbers, whose sums are exact in any order.
std::vector<float> trial_values(int64_t factor) {
  std::vector<float> values(kTrialValues);
  for (int64_t i = 0; i < kTrialValues; ++i) values[i] = static_cast<float>(factor * (1 + i % 7));
  return values;
}

std::optional<Error> join_and_try(Ranks& ranks, Backend& backend, Communicator& communicator) {
  const Tensor vector = backend.allocate(DType::kF32, 1, kTrialValues);
  backend.write(vector, trial_values(ranks.rank() + 1));
  std::string id = ranks.leads() ? communicator.new_id() : "";
  ranks.share(id);

  std::atomic<bool> wrong = false;
  const Stopwatch waited;
  const auto work = [&] {
    if (id.empty()) return;
    communicator.join(id, ranks.rank(), ranks.size());
    communicator.start_sum(vector);
    communicator.wait();
    wrong = backend.read_floats(vector) != trial_values(int64_t{ranks.size()} * (ranks.size() + 1) / 2);
  };
  const auto problem = [&]() -> std::string {
    const bool is_wrong = wrong;  // first, since a failure also makes it so
    if (std::string own = communicator.problem(); !own.empty()) return own;
    if (is_wrong) return fmt::format("{} gave a wrong sum", communicator.name());
    if (waited.seconds() < kLongestJoinSeconds) return "";
    return fmt::format("{} has not joined the ranks in {} s: NCCL_DEBUG=INFO may show why",
                       communicator.name(), kLongestJoinSeconds);
  };
  return ranks.watch({work, problem, [&] { communicator.abort(); }});
}

// Gives what stood in the way, if anything did.
std::optional<Error> open_and_join(Ranks& ranks, Backend& backend, const std::optional<std::string>& file,
                                   std::unique_ptr<Communicator>& communicator) {
  std::string obstacle;
  try {
    communicator = open_communicator(backend, file);
  } catch (const Error& error) {
    obstacle = error.what();
  }
  std::string first_name = communicator ? communicator->name() : "";
  ranks.share(first_name);
  if (communicator && communicator->name() != first_name)
    obstacle = fmt::format("it has {}, and rank 0 has {}", communicator->name(), first_name);
  if (auto first = first_obstacle(ranks, obstacle)) return first;
  return join_and_try(ranks, backend, *communicator);
}

}  // namespace

std::unique_ptr<Communicator> join_devices(Ranks& ranks, Backend& backend, bool shares_device) {
  const std::optional<std::string> setting = environment("TEMPER_NCCL");
  const bool insists = setting == "always";
  const auto own_reason = [&]() -> std::string {
    if (setting == "off") return "TEMPER_NCCL is off";
    if (!has_communicator(backend)) return fmt::format("there is no NCCL or RCCL for {}", backend.info().id);
    if (shares_device && !insists) return fmt::format("it shares {}", backend.info().id);
    return ranks.can_watch() ? "" : "its MPI cannot be called from a second thread";
  };
  std::optional<Error> obstacle = first_obstacle(ranks, own_reason());
  const bool expected = obstacle.has_value();
  std::unique_ptr<Communicator> communicator;
  if (!expected) obstacle = open_and_join(ranks, backend, insists ? std::nullopt : setting, communicator);
  if (!obstacle) {
    inform("Gradients are summed on the GPUs, by {}", communicator->name());
    return communicator;
  }
  if (insists) fail("TEMPER_NCCL=always, but {}", obstacle->what());
  if (expected) {
    inform("Gradients are summed through the host ({})", obstacle->what());
  } else {
    warn("gradients are summed through the host, which is slower: {}", obstacle->what());
  }
  return nullptr;
}

}  // namespace temper
