#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "backend/check/case_tensors.h"
#include "backend/check/op_table.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/devices/devices.h"
#include "base/error.h"
#include "base/integers.h"
#include "support/support.h"

// Runs on the device that $TEMPER_DEVICE names, or else on the CPU. Matrices get strides so large that their
// middle rows lie past element 2^31 and their last past 2^32, while few pages are ever touched.
namespace temper {
namespace {

constexpr int64_t kFarElement = int64_t{1} << 32;
constexpr int64_t kArenaBytes = 4 * kFarElement + 64 * kMiB;

std::shared_ptr<void> untouched_pages(int64_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) fail("cannot map {} bytes", bytes);
  return {memory, [bytes](void* start) { munmap(start, bytes); }};
}

// With fewer rows, the stride itself would not fit 32 bits, which no model's does. Attention's backward pass
// takes scratch that is laid out like log_sum_exp.
bool can_spread(const ops::Operand& operand) {
  return operand.tensor->rows >= 4 && !is_quantized(operand.tensor->type) && operand.name != "log_sum_exp";
}

// A row at a time, since a backend may move all that lies between rows as well.
std::vector<char> read_row(Backend& backend, const Tensor& tensor, int64_t row) {
  std::vector<char> bytes(tensor.cols * size_of(tensor.type));
  backend.read(tensor.slice_rows(row, 1), tensor.type, bytes.data());
  return bytes;
}

// The op on copies in `arena`. Every stride is a multiple of one pitch, in which each matrix has its own
// place.
ops::Op spread_out(ops::Op op, Backend& backend, const std::shared_ptr<void>& arena) {
  const auto row_bytes = [](const Tensor& tensor) {
    return round_up(tensor.cols * size_of(tensor.type), 256);
  };
  int64_t pitch = 0, place = 0;
  for (const ops::Operand& operand : ops::operands_of(op)) pitch += row_bytes(*operand.tensor);

  std::map<std::tuple<void*, int64_t>, Tensor> copies;
  for (const ops::Operand& operand : ops::operands_of(op)) {
    Tensor& tensor = *operand.tensor;
    if (is_quantized(tensor.type)) continue;
    Tensor& copy = copies[{tensor.buffer.get(), tensor.offset}];
    if (!copy) {
      const int64_t size = size_of(tensor.type);
      const int64_t least = can_spread(operand) ? ceil_div(kFarElement, tensor.rows - 1) : 1;
      copy = {arena, place, tensor.type, tensor.rows, tensor.cols, round_up(least, pitch / size)};
      TEMPER_ASSERT(place + copy.extent() <= kArenaBytes);
      place += row_bytes(tensor);
      for (int64_t row = 0; row < tensor.rows; ++row)
        backend.write(copy.slice_rows(row, 1), tensor.type, read_row(backend, tensor, row).data());
    }
    tensor = copy;
  }
  return op;
}

std::optional<std::string> find_difference(ops::Op near, ops::Op far, Backend& backend) {
  const std::vector<ops::Operand> wanted = ops::operands_of(near), got = ops::operands_of(far);
  for (size_t i = 0; i < got.size(); ++i) {
    for (int64_t row = 0; got[i].access != ops::Access::kRead && row < got[i].tensor->rows; ++row) {
      if (read_row(backend, *got[i].tensor, row) != read_row(backend, *wanted[i].tensor, row))
        return fmt::format("row {} of {} differs", row, got[i].name);
    }
  }
  return std::nullopt;
}

TEST(WideOffsets, RowsPastTwoToThe31And32GetTheSameBits) {
  const auto device = open_device({.device = environment("TEMPER_DEVICE").value_or("cpu"),
                                   .plain_tiles = environment("TEMPER_TEST_PLAIN_TILES").has_value(),
                                   .portable = true,
                                   .self_check = false});
  const auto cpu = open_cpu();
  std::shared_ptr<void> arena;
  try {
    arena = device->info().is_cpu ? untouched_pages(kArenaBytes)
                                  : device->allocate(DType::kU8, 1, kArenaBytes).buffer;
  } catch (const Error& refusal) {
    ASSERT_NE(device->info().id, "cpu") << refusal.what();
    GTEST_SKIP() << refusal.what();  // many a GPU has less memory
  }

  prepare_cases(op_cases(), *device, *cpu);
  std::set<std::string_view> spread_ops;
  std::set<std::string_view> matrix_ops;  // all but those, such as AdamW, that take one long row
  for (const OpCase& op_case : op_cases()) {
    CaseTensors tensors(*device, *cpu, 0);
    ops::Op near = op_case.make(tensors);
    const std::vector<ops::Operand> operands = ops::operands_of(near);
    if (operands.front().tensor->rows > 1) matrix_ops.insert(ops::name_of(near));
    if (std::none_of(operands.begin(), operands.end(), can_spread)) continue;
    spread_ops.insert(ops::name_of(near));
    const ops::Op far = spread_out(near, *device, arena);
    device->reserve(device->dry_run([&] { device->run(far); }));
    std::optional<std::string> difference;
    // After a fault, a GPU is of no more use.
    ASSERT_NO_THROW({
      device->run(near);
      device->run(far);
      difference = find_difference(near, far, *device);
    }) << op_case.name;
    EXPECT_EQ(difference, std::nullopt) << op_case.name;
  }
  for (const std::string_view op : matrix_ops) EXPECT_THAT(spread_ops, ::testing::Contains(op));
  EXPECT_FALSE(matrix_ops.empty());
}

}  // namespace
}  // namespace temper
