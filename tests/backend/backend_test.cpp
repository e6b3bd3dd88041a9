#include "backend/backend.h"

#include <numeric>

#include "backend/reference_backend.h"
#include "support/support.h"

// The code that all backends share: shape checks, the workspace and copies to and from the host.
namespace temper {
namespace {

using enum DType;

Tensor shape(DType type, int64_t rows, int64_t cols) { return {nullptr, 0, type, rows, cols, cols}; }

std::string complaint(const ops::Op& op) {
  return error_of([&] { ops::check(op, kBF16); });
}

TEST(OpChecks, NameTheOpTheOperandAndBothShapes) {
  const Tensor x = shape(kBF16, 3, 4);
  EXPECT_EQ(complaint(ops::Matmul{.a = x, .b = shape(kBF16, 5, 6), .out = shape(kBF16, 3, 5)}),
            "matmul: wanted b as bf16[5, 4], got bf16[5, 6]");
  EXPECT_EQ(complaint(ops::Matmul{.layout = ops::Layout::kTN, .a = x, .b = x, .out = shape(kF32, 4, 5)}),
            "matmul: wanted b as bf16[3, 5], got bf16[3, 4]");
  EXPECT_EQ(complaint(ops::SwiGlu{x, shape(kF32, 3, 4), x}),
            "swiglu: wanted up as bf16[3, 4], got f32[3, 4]");
}

TEST(OpChecks, WantOptionalOperandsInPairs) {
  const Tensor x = shape(kBF16, 4, 4);
  EXPECT_EQ(complaint(ops::Matmul{.a = x, .b = x, .extra_a = x, .out = x}), "matmul: extra_b is missing");
  EXPECT_EQ(complaint(ops::RmsNorm{.x = x, .residual = x, .weight = shape(kF32, 1, 4), .out = x}),
            "rms_norm: sum is missing");
}

TEST(OpChecks, AllowSixteenBitWeightsOnlyBesideF32Activations) {
  const auto product = [](DType act) {
    return ops::Matmul{.a = shape(act, 2, 2), .b = shape(kF16, 2, 2), .out = shape(act, 2, 2)};
  };
  EXPECT_NO_THROW(ops::check(product(kF32), kF32));
  EXPECT_EQ(complaint(product(kBF16)), "matmul: wanted b as bf16[2, 2], got f16[2, 2]");
}

TEST(OpChecks, RefuseHeadsThatDoNotFit) {
  EXPECT_EQ(complaint(ops::Rope{.x = shape(kBF16, 1, 12), .head_size = 8}),
            "rope: x bf16[1, 12] is not made of heads of 8");
  EXPECT_EQ(complaint(ops::Rope{shape(kBF16, 1, 8), shape(kF32, 9, 6), shape(kI32, 1, 1), 4}),
            "rope: a table f32[9, 6] does not hold pairs for heads of 4");
  EXPECT_THAT(complaint(ops::Attention{.q = shape(kBF16, 1, 24), .k = shape(kBF16, 1, 16), .head_size = 8}),
              HasSubstr("got 3 heads of 8 over 2 KV heads"));
  EXPECT_THAT(
      complaint(ops::Attention{.q = shape(kBF16, 1, 528), .k = shape(kBF16, 1, 528), .head_size = 528}),
      HasSubstr("wanted heads of at most 512"));
}

TEST(OpChecks, RefuseALayoutWhoseRowsOverlap) {
  Tensor transposed = shape(kBF16, 3, 4);
  transposed.stride = 1;
  EXPECT_EQ(complaint(ops::Clear{transposed}), "clear: the rows of out bf16[3, 4] overlap (stride 1)");
}

TEST(Workspace, ReusesAPlaceOnceItsLastViewIsGone) {
  ReferenceBackend backend;
  const int64_t needed = backend.dry_run([&] {
    Tensor first = backend.scratch(kF32, 4, 64);
    const Tensor second = backend.scratch(kF32, 4, 64);
    Tensor view = first.slice_rows(1, 1);
    first = {};
    EXPECT_EQ(backend.scratch(kF32, 1, 1).offset, 2048);
    view = {};
    EXPECT_EQ(backend.scratch(kF32, 1, 1).offset, 0);
    EXPECT_EQ(backend.scratch(kF32, 5, 64).offset, 2048);  // too large for the gap
  });
  EXPECT_EQ(needed, 2048 + 5 * 256);
  EXPECT_EQ(backend.allocation_count(), 0);
}

TEST(Workspace, StaysFlatWhilePreparedWorkRuns) {
  ReferenceBackend backend;
  const Tensor total = backend.allocate(kF32, 1, 2);
  const auto work = [&] {
    const Tensor step = backend.scratch(kF32, 1, 2);
    backend.write(step, std::vector<float>{1, 2});
    backend.run(ops::Copy{step, total, /*accumulate=*/true});
  };
  backend.prepare(work);
  const int64_t allocations = backend.allocation_count();
  for (int i = 0; i < 100; ++i) work();
  backend.prepare(work);
  EXPECT_EQ(backend.allocation_count(), allocations);
  EXPECT_THAT(backend.read_floats(total), ElementsAre(100, 200));  // dry runs added nothing
}

TEST(Workspace, RefusesWorkThatWasNotPrepared) {
  ReferenceBackend backend;
  backend.prepare([&] { backend.scratch(kF32, 1, 64); });
  EXPECT_THROW(backend.scratch(kF32, 2, 64), std::logic_error);
}

TEST(Workspace, NoBlockStraddlesTwoBuffers) {
  ReferenceBackend backend;
  backend.buffer_limit = 1024;
  const auto take = [&] {
    return std::vector{backend.scratch(kF32, 3, 64), backend.scratch(kF32, 2, 64),
                       backend.scratch(kF32, 1, 64)};
  };
  backend.prepare(take);
  const std::vector<Tensor> blocks = take();
  EXPECT_NE(blocks[1].buffer, blocks[0].buffer);
  EXPECT_EQ(blocks[1].offset, 0);
  EXPECT_EQ(blocks[2].buffer, blocks[0].buffer);
  EXPECT_EQ(blocks[2].offset, 768);
  EXPECT_THAT(error_of([&] { backend.scratch(kF32, 5, 64); }),
              HasSubstr("exceeds the device's largest buffer"));
}

TEST(HostCopies, TouchOnlyTheElementsOfAStridedView) {
  for (const DType type : {kF32, kBF16}) {
    ReferenceBackend backend;
    const Tensor whole = backend.allocate(type, 3, 4);
    backend.write(whole, std::vector<float>(12, 9));
    const Tensor view = whole.slice_rows(1, 2).slice_cols(1, 2);
    backend.write(view, std::vector<float>{1, 2, 3, 4});
    EXPECT_THAT(backend.read_floats(view), ElementsAre(1, 2, 3, 4));
    EXPECT_EQ(backend.read_floats(whole), std::vector<float>({9, 9, 9, 9, 9, 1, 2, 9, 9, 3, 4, 9}));
  }
}

TEST(HostCopies, CarryAMatrixLargerThanTheStagingBuffer) {
  ReferenceBackend backend;
  const Tensor tall = backend.allocate(kF32, 5000, 1001).slice_cols(8, 3);  // 20 MB from first to last
  std::vector<float> values(tall.rows * tall.cols);
  std::iota(values.begin(), values.end(), 0.0F);
  backend.write(tall, values);
  EXPECT_EQ(get(tall, 4999, 2), 14999);
  EXPECT_EQ(backend.read_floats(tall), values);
}

TEST(HostMemory, IsRefusedByOps) {
  ReferenceBackend backend;
  const Tensor offloaded = backend.allocate_on_host(kF32, 2, 8);
  EXPECT_EQ(
      error_of([&] { backend.run(ops::Copy{offloaded.slice_rows(1, 1), backend.allocate(kF32, 1, 8)}); }),
      "copy: from f32[1, 8] is in the host's memory");
}

TEST(HostMemory, GoesToTheDeviceAndBack) {
  ReferenceBackend backend;
  const Tensor first = backend.allocate_on_host(kBF16, 2, 3);
  const Tensor second = backend.allocate_on_host(kBF16, 2, 3);
  const Tensor device = backend.allocate(kBF16, 2, 3);
  backend.write_weight(first, HostTensor::from_floats({1, 2, 3, 4, 5, 6}, {2, 3}));
  backend.start_transfer(first, device);
  backend.finish_transfers();
  backend.start_transfer(device, second);
  backend.finish_transfers();
  EXPECT_THAT(backend.read_floats(second), ElementsAre(1, 2, 3, 4, 5, 6));
  EXPECT_THROW(backend.start_transfer(first, second), std::logic_error);
  EXPECT_THROW(backend.start_transfer(first, device.slice_rows(0, 1)), std::logic_error);
}

TEST(Measuring, CountsQuantizedAndHostBytesAndAllocatesNothing) {
  ReferenceBackend backend;
  const int64_t bytes = quantized_layout(kNF4, 64, 100).bytes;
  const int64_t workspace = backend.count_only([&] {
    EXPECT_EQ(backend.load_weight({kNF4, {64, 100}}).stride, 100);
    backend.start_transfer(backend.allocate_on_host(kNF4, 64, 100), backend.scratch(kNF4, 64, 100));
    backend.finish_transfers();
  });
  EXPECT_EQ(workspace, round_up(bytes, 256));
  EXPECT_EQ(backend.requested_bytes(), bytes);
  EXPECT_EQ(backend.requested_host_bytes(), bytes);
  EXPECT_EQ(backend.allocation_count(), 0);
}

}  // namespace
}  // namespace temper
