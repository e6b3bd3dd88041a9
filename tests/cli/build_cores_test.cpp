#include "cli/program.h"

namespace temper {
namespace {

using BuildScript = Cli;

TEST_F(BuildScript, StartsNoMoreCompilersThanTheContainersQuota) {
  const auto cores_of_64 = [&](const std::string& files) {
    const std::string script = (fixture("") / "../../scripts/setup.sh").string();
    folder.write("cores.sh",
                 "set -euo pipefail; root=.; . '" + script + "'; nproc() { echo 64; }; cores group");
    return shell("rm -rf group; mkdir -p group/cpu; (cd group; " + files + "); bash cores.sh").out;
  };
  EXPECT_EQ(cores_of_64("echo 150000 100000 >cpu.max"), "2\n");
  EXPECT_EQ(cores_of_64("echo 9900000 100000 >cpu.max"), "64\n");
  EXPECT_EQ(cores_of_64("echo max 100000 >cpu.max"), "64\n");
  EXPECT_EQ(cores_of_64("echo 300000 >cpu/cpu.cfs_quota_us; echo 100000 >cpu/cpu.cfs_period_us"), "3\n");
  EXPECT_EQ(cores_of_64("echo -1 >cpu/cpu.cfs_quota_us; echo 100000 >cpu/cpu.cfs_period_us"), "64\n");
  EXPECT_EQ(cores_of_64("true"), "64\n");
}

}  // namespace
}  // namespace temper
