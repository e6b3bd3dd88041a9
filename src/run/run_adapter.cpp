#include "run/run_adapter.h"

#include <set>

#include "base/error.h"
#include "base/log.h"
#include "checkpoints/fingerprint.h"
#include "run/run_files.h"
#include "run/run_record.h"

namespace temper {
namespace {

// The last held-out loss must exceed the lowest by both this share and this many nats.
constexpr double kClearShare = 0.05;
constexpr double kClearNats = 0.02;

// RUN, if `name` is RUN/`part`.
std::optional<Path> run_above(const Path& name, const char* part) {
  const Path given = name.has_filename() ? name : name.parent_path();
  const Path parent = given.has_parent_path() ? given.parent_path() : ".";
  return given.filename() == part && is_run(parent) ? std::optional(parent) : std::nullopt;
}

}  // namespace

bool prefers_best(const RunRecord& run) {
  if (!is_run(run.folder / kRunBestFolder) || !run.last_valid_loss || !run.result->best_valid_loss)
    return false;
  const double best = *run.result->best_valid_loss;
  return *run.last_valid_loss - best > std::max(kClearShare * best, kClearNats) && run.holds_out_enough();
}

Path run_folder_of(const Path& name) {
  return path_exists(name) ? name : run_above(name, "last").value_or(name);
}

Path adapter_meant_by(const Path& name) {
  Path folder = run_folder_of(name);
  const std::optional<Path> named_part_of = folder != name ? folder : run_above(name, kRunBestFolder);
  const auto run = read_run_record(named_part_of.value_or(name));
  if (!run && path_exists(name / kRunCheckpointFile))
    fail("{} is unfinished, and has no adapter yet: its command with --resume continues it", name);
  if (!run || !run->result) return folder;
  if (run->result->interrupted) {
    warn("{} is unfinished: it stopped after step {} of {}, and its command with --resume continues it",
         run->folder, run->result->steps, run->options.steps.value_or(0));
  }
  if (named_part_of || !prefers_best(*run)) return folder;
  inform("Using the best adapter, {} (step {}, held-out loss {:.4f}): {} is clearly worse ({:.4f})",
         name / kRunBestFolder, run->result->best_step.value_or(0), *run->result->best_valid_loss,
         name / "last", *run->last_valid_loss);
  return name / kRunBestFolder;
}

void expect_base_of(const std::shared_ptr<const RunRecord>& run, const OfferedBase& offered,
                    std::unique_ptr<Weights>& weights) {
  if (!run) return;
  weights = std::make_unique<FingerprintedWeights>(std::move(weights), [=](const std::string& seen) {
    const auto differ = [](const std::string& a, const std::string& b) {
      return !a.empty() && !b.empty() && a != b;
    };
    const bool other_weights = differ(run->base.weights_fingerprint, seen);
    if (!other_weights && !differ(run->base.config_fingerprint, offered.config_fingerprint)) return;
    const std::string problem = fmt::format(
        "{} was trained on {} of {}", run->folder,
        other_weights ? "other weights than those" : "another configuration than that", offered.name);
    if (offered.is_implied) {
      fail(
          "{}, which has been replaced or changed since; give the base that you mean as MODEL, with "
          "--adapter {}",
          problem, run->folder);
    }
    static std::set<std::string> told;  // an export loads its base several times
    if (told.insert(problem).second) warn("{}", problem);
  });
}

}  // namespace temper
