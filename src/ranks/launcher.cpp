#include "ranks/ranks.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>

#include "base/log.h"
#include "system/system_files.h"

namespace temper {
namespace {

constexpr const char* kRunApart = "TEMPER_MPI=off makes each process a run of its own";

// Whether an MPI launcher has started this process: Open MPI's, MPICH's and those like it, or srun with PMI.
bool has_process_manager() {
  return environment("OMPI_COMM_WORLD_SIZE") || environment("PMI_SIZE") || environment("PMIX_RANK");
}

// A command typed into the shell of `srun --pty` inherits the step's variables, but is none of its tasks.
bool is_typed_in_slurm_shell() {
  return isatty(STDIN_FILENO) != 0 && environment("SLURM_TASK_PID") != std::to_string(getpid());
}

// The count that the launcher's environment variables give.
int processes_launched() {
  auto count = environment("OMPI_COMM_WORLD_SIZE");
  if (!count) count = environment("PMI_SIZE");
  if (!count && (has_process_manager() || !is_typed_in_slurm_shell()))
    count = environment("SLURM_STEP_NUM_TASKS");
  return count ? static_cast<int>(std::strtol(count->c_str(), nullptr, 10)) : 1;
}

Path plugin_file(int processes) {
  if (const auto given = environment("TEMPER_MPI")) return fs::absolute(*given);
  const Path beside = program_file().parent_path();
  const Path installed = (beside / TEMPER_MPI_FOLDER).lexically_normal();
  for (const Path& folder : {beside, installed}) {
    if (fs::exists(folder / TEMPER_MPI_FILE)) return folder / TEMPER_MPI_FILE;
  }
  fail(
      "{} processes were launched, but there is no {} in {} or {} to join them: install MPI (libopenmpi-dev, "
      "or Homebrew's open-mpi) and build Temper again; {}",
      processes, TEMPER_MPI_FILE, beside, installed, kRunApart);
}

std::unique_ptr<Transport> open_plugin(const Path& file) {
  // Global, since MPI's own plug-ins may look for its symbols there. It stays loaded.
  void* plugin = dlopen(file.c_str(), RTLD_NOW | RTLD_GLOBAL);
  if (plugin == nullptr) fail("cannot load the MPI plug-in: {}; {}", dlerror(), kRunApart);
  const auto make =
      reinterpret_cast<decltype(&temper_new_transport_2)>(dlsym(plugin, "temper_new_transport_2"));
  if (make == nullptr) fail("{}: this is not the MPI plug-in of this version of Temper", file);
  return std::unique_ptr<Transport>(make());
}

int work_and_leave(Ranks& ranks, const std::function<int(Ranks&)>& work) {
  const LogFilter filter(
      [&](LogLevel level, std::string_view message) { return ranks.shows(level, message); });
  int status = 0;
  try {
    status = work(ranks);
  } catch (const std::exception& error) {
    try {
      ranks.leave(as_error(error));
      if (!ranks.leads()) return 0;
    } catch (const RankFailed&) {  // NOLINT(bugprone-empty-catch)
      // Rank 0 could not be told, so this rank reports its own error.
    }
    throw;
  }
  ranks.leave();
  return ranks.leads() ? status : 0;
}

}  // namespace

bool is_one_of_ranks() { return processes_launched() > 1 && environment("TEMPER_MPI") != "off"; }

int run_on_ranks(const std::function<int(Ranks&)>& work) {
  if (!is_one_of_ranks()) return work(Ranks::alone());
  const int processes = processes_launched();
  if (!has_process_manager()) {
    fail(
        "srun has started {} tasks with no way to find each other: give it --mpi=pmix, or another that `srun "
        "--mpi=list` names; {}",
        processes, kRunApart);
  }
  const Path plugin = plugin_file(processes);
  Ranks ranks(open_plugin(plugin));
  if (ranks.size() != processes) {
    fail(
        "{} processes were launched, but MPI has joined {}: use the launcher of the MPI that {} was built "
        "with, or `srun --mpi=pmix`; {}",
        processes, ranks.size(), plugin, kRunApart);
  }
  return work_and_leave(ranks, work);
}

}  // namespace temper
