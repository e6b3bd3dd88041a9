#include "cli/program.h"

namespace temper {
namespace {

class Slurm : public Cli {
 protected:
  Outcome train_with(const std::string& variables) const {
    return shell(variables + R"( "$T" train model rows.jsonl -o run --steps 1 --threads 1)");
  }
};

TEST_F(Slurm, TasksWithoutPmiAreRefusedBeforeAnyOfThemTrains) {
  for (const std::string task : {"0", "3"}) {
    const Outcome outcome = train_with("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=" + task);
    EXPECT_EQ(outcome.status, 1);
    EXPECT_THAT(outcome.last_line(),
                AllOf(HasSubstr("4 tasks"), HasSubstr("--mpi=pmix"), HasSubstr("TEMPER_MPI=off")));
    EXPECT_FALSE(fs::exists(folder.path() / "run"));
  }
}

TEST_F(Slurm, AProcessThatIsMeantToBeAloneTrains) {
  // The last but one is a batch script, which runs once however many tasks its job may start.
  for (const char* variables :
       {"SLURM_STEP_NUM_TASKS=1", "SLURM_STEP_NUM_TASKS=4 TEMPER_MPI=off", "SLURM_NTASKS=4 SLURM_PROCID=0",
        "SLURM_STEP_NUM_TASKS=4 OMPI_COMM_WORLD_SIZE=1"}) {
    const Outcome outcome = train_with(variables);
    EXPECT_EQ(outcome.status, 0) << variables << ": " << outcome.err;
    fs::remove_all(folder.path() / "run");
  }
}

}  // namespace
}  // namespace temper
