#include <cmath>
#include <map>
#include <numeric>

#include "backend/check/case_tensors.h"
#include "backend/check/op_table.h"
#include "backend/check/operand_values.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/cpu_ops.h"
#include "backend/cpu/gemm.h"
#include "backend/cpu_target.h"
#include "backend/reference_backend.h"
#include "base/error.h"
#include "base/integers.h"
#include "support/support.h"
#include "system/cores.h"
#include "system/machine.h"
#include "system/thread_pool.h"

namespace temper {
namespace {

using enum DType;

Tensor matrix(Backend& backend, int64_t rows, const std::vector<float>& values) {
  Tensor tensor = backend.allocate(kF32, rows, std::ssize(values) / rows);
  backend.write(tensor, values);
  return tensor;
}

Tensor integers(Backend& backend, const std::vector<int32_t>& values) {
  Tensor tensor = backend.allocate(kI32, 1, std::ssize(values));
  backend.write(tensor, values);
  return tensor;
}

class CpuTarget : public OnEachCpuTarget {
 protected:
  std::unique_ptr<Backend> cpu = open_cpu(3);
  ReferenceBackend reference;
};

INSTANTIATE_TEST_SUITE_P(Each, CpuTarget, cpu_targets(), cpu_target_name);

TEST_P(CpuTarget, OpTablePassesOnStridedViewsAndOddLengths) {
  for (const OpCase& op_case : op_cases())
    EXPECT_EQ(check_case(op_case, *cpu, reference), std::nullopt) << op_case.name;
}

TEST_P(CpuTarget, ProbabilitiesSumToOneWhenAllLogitsAreVeryNegative) {
  for (const int64_t vocabulary : {32000, 65537, 262208}) {
    CaseTensors tensors(*cpu, reference, vocabulary);
    const Tensor logits = tensors.filled(
        kF32, 1, vocabulary, [&](int64_t, int64_t) { return tensors.random().symmetric(3) - 300; });
    cpu->run(ops::CrossEntropy{logits, tensors.integers({5}), tensors.output(kF32, 1, 1),
                               tensors.filled(kF32, 1, 1, [](int64_t, int64_t) { return 1.0F; })});
    const std::vector<float> gradient = cpu->read_floats(logits);
    const double one_hot = 1;
    EXPECT_NEAR(std::accumulate(gradient.begin(), gradient.end(), one_hot), 1, 1e-6) << vocabulary;
  }
}

TEST_P(CpuTarget, ANanLogitGivesANanLoss) {
  for (const int64_t at : {0, 17, 39}) {
    std::vector<float> logits(40, 1);
    logits[at] = NAN;
    const Tensor loss = cpu->allocate(kF32, 1, 1);
    cpu->run(ops::CrossEntropy{matrix(*cpu, 1, logits), integers(*cpu, {3}), loss});
    EXPECT_TRUE(std::isnan(cpu->read_floats(loss)[0])) << at;
  }
}

TEST(Cpu, OpTablePassesOnOneThread) {
  const auto cpu = open_cpu(1);
  ReferenceBackend reference;
  for (const OpCase& op_case : op_cases())
    EXPECT_EQ(check_case(op_case, *cpu, reference), std::nullopt) << op_case.name;
}

bool uses_library(const OpCase& op_case, Backend& cpu, Backend& trusted) {
  CaseTensors tensors(cpu, trusted, 1);
  const ops::Op op = op_case.make(tensors);
  if (op_case.name.find("_rank") != std::string::npos) return true;  // for some of the fused LoRA products
  const auto* matmul = std::get_if<ops::Matmul>(&op);
  return matmul != nullptr && cpu::blas_is_faster(cpu::product_of(*matmul));
}

// Which products go to the library differs between systems, so here it is given them all.
TEST(Cpu, TheLibraryMultipliesEveryLayoutAndType) {
  const auto cpu = open_cpu(1);
  ReferenceBackend reference;
  const auto scratch = std::make_unique<cpu::PackedBlock>();
  for (const OpCase& op_case : op_cases()) {
    if (!op_case.name.starts_with("matmul/")) continue;
    CaseTensors tensors(*cpu, reference, 1);
    auto op = std::get<ops::Matmul>(op_case.make(tensors));
    op.extra_a = op.extra_b = op.addend = {};
    const OperandValues before = read_operands(*cpu, op), wanted = run_on_copies(op, before, reference);
    const std::vector<double> tolerance = tolerances_of(op, kF32, before, wanted).at("out").values;
    cpu::blas_gemm(cpu::product_of(op), *scratch);
    const std::vector<double> got = read_matrix(*cpu, op.out).values, &want = wanted.at("out").values;
    for (size_t i = 0; i < got.size(); ++i) ASSERT_NEAR(got[i], want[i], tolerance[i]) << op_case.name;
  }
}

TEST(Cpu, OurKernelsGiveTheSameBitsOnAnyNumberOfThreads) {
  const auto trusted = open_cpu(1);
  const auto results = [&](const OpCase& op_case, Backend& cpu) {
    CaseTensors tensors(cpu, *trusted, 1);
    ops::Op op = op_case.make(tensors);
    cpu.run(op);
    std::vector<std::vector<double>> outputs;
    for (const ops::Operand& operand : ops::operands_of(op)) {
      if (operand.access != ops::Access::kRead) outputs.push_back(read_matrix(cpu, *operand.tensor).values);
    }
    return outputs;
  };
  const auto one = open_cpu(1), two = open_cpu(2), many = open_cpu(13);
  for (const OpCase& op_case : op_cases()) {
    if (uses_library(op_case, *one, *trusted))
      continue;  // which may sum differently in a piece of another size
    const auto wanted = results(op_case, *one);
    EXPECT_TRUE(results(op_case, *two) == wanted) << op_case.name;
    EXPECT_TRUE(results(op_case, *many) == wanted) << op_case.name;
  }
}

TEST(Cpu, UsesAWeightWhereItLiesAndKeepsItAlive) {
  const auto cpu = open_cpu(1);
  HostTensor host = HostTensor::from_floats({1, 2, 3, 4, 5, 6}, {2, 3});
  const Tensor weight = cpu->load_weight(host);
  EXPECT_EQ(weight.buffer.get(), host.data);
  const std::weak_ptr<const void> owner = host.owner;
  host = {};
  ASSERT_FALSE(owner.expired());
  EXPECT_THAT(cpu->read_floats(weight.slice_cols(1, 2)), ElementsAre(2, 3, 5, 6));
}

TEST(Cpu, RefusesIndicesOutOfRange) {
  const auto cpu = open_cpu(1);
  const Tensor x = cpu->allocate(kF32, 2, 4), out = cpu->allocate(kF32, 2, 4),
               row = cpu->allocate(kF32, 1, 2);
  EXPECT_EQ(error_of([&] { cpu->run(ops::GatherRows{x, integers(*cpu, {0, 2}), out}); }),
            "gather_rows: index[1] is 2, wanted 0 to 1");
  EXPECT_EQ(error_of([&] { cpu->run(ops::CrossEntropy{x, integers(*cpu, {-100, 2}), row}); }),
            "cross_entropy: labels[0] is -100, wanted 0 to 3");
  const ops::Attention attention{x, x, x, integers(*cpu, {0, 0}), integers(*cpu, {1, 3}), out, row, 4};
  EXPECT_THAT(error_of([&] { cpu->run(attention); }), HasSubstr("got [0, 3) for query 1"));
}

TEST(Cpu, RefusesWhatTheMachineCannotGive) {
  EXPECT_EQ(error_of([] { open_cpu(-1); }), "wanted 1 to 1024 threads, got -1");
  EXPECT_THAT(error_of([] { open_cpu(1)->allocate(kF32, kGiB, kGiB); }), HasSubstr("out of memory: wanted"));
}

TEST(Cpu, ReportsItsMemory) {
  const auto cpu = open_cpu();
  EXPECT_EQ(cpu->info().id, "cpu");
  EXPECT_GT(cpu->available_bytes(), 0);
  EXPECT_LE(cpu->available_bytes(), cpu->info().memory_bytes);
  const Tensor touched = cpu->allocate(kF32, 16, kMiB);
  cpu->run(ops::Clear{touched});
  EXPECT_GE(cpu->peak_bytes(), touched.extent());
  EXPECT_LE(cpu->peak_bytes(), cpu->info().memory_bytes);
}

TEST(ThreadPool, RunsEachTaskOnceAndPassesOnAFailure) {
  cpu::ThreadPool pool(4);
  EXPECT_EQ(error_of([&] {
              pool.for_each(9, [](int64_t index, int) {
                if (index == 5) fail("task five");
              });
            }),
            "task five");
  for (int count = 0; count < 200; ++count) {
    std::vector<int> runs(count);
    pool.for_each(count, [&](int64_t index, int thread) { runs[index] += thread < pool.size() ? 1 : 0; });
    ASSERT_EQ(runs, std::vector<int>(count, 1));
  }
}

#ifdef __x86_64__
TEST(ThreadPool, FlushesSubnormalsOnlyInsideTasks) {
  const volatile float tiny = 1e-40F;
  std::vector<float> doubled(8, 1);
  cpu::ThreadPool(2).for_each(8, [&](int64_t index, int) { doubled[index] = tiny * 2; });
  EXPECT_EQ(doubled, std::vector<float>(8, 0));
  EXPECT_GT(tiny * 2, 0);
}
#endif

struct CgroupLimits {
  std::optional<int> cores;
  std::optional<cpu::Memory> memory;
};

CgroupLimits limits_of(const std::map<std::string, std::string>& files) {
  const TemporaryFolder root;
  for (const auto& [name, text] : files) {
    make_folders((root.path() / name).parent_path());
    root.write(name, text);
  }
  return {cgroup_cores(root.path()), cpu::cgroup_memory(root.path())};
}

TEST(Cgroups, Version2TakesTheTightestAncestorAndCountsFilePagesAsAvailable) {
  const auto limits =
      limits_of({{"proc/self/cgroup", "0::/jobs/mine\n"},
                 {"sys/fs/cgroup/cpu.max", "800000 100000\n"},
                 {"sys/fs/cgroup/jobs/cpu.max", "250000 100000\n"},
                 {"sys/fs/cgroup/jobs/memory.max", "1000\n"},
                 {"sys/fs/cgroup/jobs/memory.current", "700\n"},
                 {"sys/fs/cgroup/jobs/memory.stat", "anon 400\ninactive_file 200\nactive_file 100\n"},
                 {"sys/fs/cgroup/jobs/mine/cpu.max", "max 100000\n"},
                 {"sys/fs/cgroup/jobs/mine/memory.max", "max\n"}});
  EXPECT_EQ(limits.cores, 3);
  EXPECT_EQ(limits.memory.value().total, 1000);
  EXPECT_EQ(limits.memory.value().available, 600);
}

TEST(Cgroups, Version1InAContainerThatSeesOnlyItsOwnGroup) {
  const auto limits =
      limits_of({{"proc/self/cgroup", "5:cpuset:/\n4:memory:/docker/1\n3:cpu,cpuacct:/docker/1\n"},
                 {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n"},
                 {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"},
                 {"sys/fs/cgroup/memory/memory.limit_in_bytes", "1000\n"},
                 {"sys/fs/cgroup/memory/memory.usage_in_bytes", "900\n"},
                 {"sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 50\n"}});
  EXPECT_EQ(limits.cores, 1);
  EXPECT_EQ(limits.memory.value().available, 150);
}

TEST(Cgroups, NoFilesOrNoQuotaMeansNoLimit) {
  EXPECT_FALSE(limits_of({}).memory);
  EXPECT_FALSE(limits_of({{"proc/self/cgroup", "3:cpu:/\n"},
                          {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n"},
                          {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"}})
                   .cores);
}

TEST(Cores, OnAMacAllButTheEfficiencyCoresCount) {
  const auto count = [](const std::vector<CoreLevel>& levels) { return performance_cores(levels); };
  EXPECT_EQ(count({{"Performance", 8}, {"Efficiency", 2}}), 8);  // M1 Pro
  EXPECT_EQ(count({{"Super", 4}, {"Efficiency", 6}}), 4);        // M5
  EXPECT_EQ(count({{"Super", 5}, {"Performance", 10}}), 15);     // M5 Pro
  EXPECT_EQ(count({{"Super", 6}, {"Performance", 12}}), 18);     // M5 Max
  EXPECT_EQ(count({{"", 4}, {"", 4}}), 4);
}

}  // namespace
}  // namespace temper
