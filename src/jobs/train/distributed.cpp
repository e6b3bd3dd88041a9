#include "jobs/train/distributed.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>
#include <thread>

#include "backend/devices/devices.h"
#include "base/digest.h"
#include "base/json.h"
#include "base/log.h"
#include "jobs/train/joining.h"
#include "jobs/train/resuming.h"
#include "plan/planner.h"
#include "system/cores.h"
#include "system/machine.h"
#include "system/system_files.h"
#include "text/jinja/template.h"

namespace temper {
namespace {

// Each rank's `facts`, with its "rank" and "machine".
std::vector<Json> facts_of_all(Ranks& ranks, Json facts) {
  facts.update({{"rank", ranks.rank()}, {"machine", ranks.machine()}});
  std::vector<Json> all;
  for (const std::string& text : ranks.gather(to_text(facts))) all.push_back(Json::parse(text));
  return all;
}

// The facts of the ranks on this machine that have this rank's value for `key`, its own included.
std::vector<Json> neighbours(const Ranks& ranks, std::vector<Json> all, const char* key = "machine") {
  const Json own = all[ranks.rank()];
  std::erase_if(all,
                [&](const Json& each) { return each["machine"] != own["machine"] || each[key] != own[key]; });
  return all;
}

std::string of_rank_0(Ranks& ranks, std::string own) {
  ranks.share(own);
  return own;
}

void choose_own_device(Ranks& ranks, DeviceOptions& options) {
  // A launcher may have bound each rank to some cores.
  const std::vector<Json> all =
      facts_of_all(ranks, {{"cores", text_after("/proc/self/status", "Cpus_allowed_list:").value_or("")}});
  const std::vector<Json> local = neighbours(ranks, all);
  const auto place =
      std::ranges::count_if(local, [&](const Json& each) { return each["rank"] < ranks.rank(); });
  options.device =
      device_for_process(survey_backends(options.device), options.device, static_cast<int>(place));

  // hardware_concurrency() counts all the machine's threads, whatever this rank may use.
  if (usable_cores() == 1 && std::thread::hardware_concurrency() > 2 * local.size() && cgroup_cores() != 1)
    warn("a rank is bound to one core, which slows loading and work on the CPU: give mpirun --bind-to none");
  if (options.threads > 0) return;
  const int64_t of_cores = usable_cores() / std::ssize(neighbours(ranks, all, "cores"));
  const int64_t of_quota = cgroup_cores().value_or(INT32_MAX) / std::ssize(local);
  options.threads = static_cast<int>(std::max<int64_t>(1, std::min(of_cores, of_quota)));
}

void announce_ranks(const std::vector<Json>& all) {
  std::map<int, std::vector<std::string>> devices_by_machine;
  for (const Json& each : all) devices_by_machine[each["machine"]].push_back(each["id"]);
  std::vector<std::string> lists;
  lists.reserve(devices_by_machine.size());
  for (const auto& [machine, devices] : devices_by_machine)
    lists.push_back(fmt::to_string(fmt::join(devices, ", ")));
  inform("Ranks: {} on {} machine{} ({})", all.size(), lists.size(), lists.size() == 1 ? "" : "s",
         fmt::join(lists, "; "));
}

}  // namespace

void share_template_time(Ranks& ranks) {
  if (ranks.are_several())
    setenv("SOURCE_DATE_EPOCH", of_rank_0(ranks, std::to_string(jinja::template_time())).c_str(), 1);
}

void refuse_disagreement(Ranks& ranks, const Json& record) {
  if (!ranks.are_several()) return;
  const std::vector<std::string> differences = changes_between(
      {Json::parse(of_rank_0(ranks, to_text(record))), ""}, {Json::parse(to_text(record)), ""}, true);
  if (!differences.empty()) fail("all ranks must train the same thing, but {}", fmt::join(differences, "; "));
}

void refuse_other_values(Ranks& ranks, const Trainables& trainables) {
  if (!ranks.are_several()) return;
  Backend& backend = trainables.backend;
  std::string chain;
  trainables.for_each_piece(&nn::Parameter::value, [&](const Tensor& piece) {
    const std::vector<float> values = backend.read_floats(piece);
    chain =
        digest(chain + digest({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)}));
  });
  if (of_rank_0(ranks, chain) != chain)
    fail("the adapter to start from is not rank 0's, or lies otherwise in {}", backend.info().id);
}

OwnDevice open_own_device(TrainOptions& options, const DeviceOpener& open) {
  Ranks& ranks = *options.ranks;
  if (!ranks.are_several()) return {open(options.device)};
  choose_own_device(ranks, options.device);
  std::unique_ptr<Backend> backend = open(options.device);
  const std::string& id = backend->info().id;
  const std::vector<Json> all = facts_of_all(ranks, {{"id", id}, {"identity", identity_of_device(id)}});
  announce_ranks(all);

  const auto sharers = std::ssize(neighbours(ranks, all, "identity"));
  std::unique_ptr<Communicator> communicator = join_devices(ranks, *backend, sharers > 1);

  // Every rank's device and communicator have their memory by now, and none loads anything before
  // check_host_memory.
  const int64_t part = room_on(*backend, {}) / sharers;
  if (sharers > 1 && part < options.plan.memory_limit.value_or(INT64_MAX)) {
    options.plan.memory_limit = part;
    inform("{} ranks share {}, so each has a --memory-limit of {}", sharers, id, format_bytes(part));
  }
  return {std::move(backend), std::move(communicator)};
}

void check_host_memory(Ranks& ranks, const Plan& plan) {
  if (!ranks.are_several()) return;
  const int64_t available = cpu::usable_memory().available;
  int64_t needed = 0;
  for (const Json& each : neighbours(ranks, facts_of_all(ranks, {{"bytes", plan.memory.host}})))
    needed += each["bytes"].get<int64_t>();
  if (needed > available) {
    fail(
        "this machine's ranks need {} of the host's memory, but {} is free: use fewer of them, or --quantize "
        "nf4",
        format_bytes(needed), format_bytes(available));
  }
}

}  // namespace temper
