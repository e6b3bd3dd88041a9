#include <cmath>
#include <numeric>

#include "backend/check/operand_values.h"
#include "backend/check/optimizer.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/devices/devices.h"
#include "backend/gpu/gguf_planes.h"
#include "base/error.h"
#include "quant/quantize.h"
#include "quant/random_matrix.h"
#include "quant/type_choices.h"
#include "support/support.h"

// These run on the device that $TEMPER_DEVICE names, real or emulated, or else on the CPU.
namespace temper {
namespace {

using enum DType;
using enum ops::Layout;

class Quantized : public ::testing::Test {
 protected:
  void run(const std::vector<ops::Op>& work) const {
    const auto all = [&] {
      for (const ops::Op& op : work) device->run(op);
    };
    device->prepare(all);
    all();
  }

  std::unique_ptr<Backend> device =
      open_device({.device = environment("TEMPER_DEVICE").value_or("cpu"),
                   .plain_tiles = environment("TEMPER_TEST_PLAIN_TILES").has_value(),
                   .portable = true,
                   .self_check = false});
  std::unique_ptr<Backend> cpu = open_cpu();
  CaseTensors tensors{*device, *cpu, 1};
};

// The two may sum in different orders. Results are f32, so that this is all that they may differ by.
TEST_F(Quantized, FusedProductEqualsDequantisingThenMultiplying) {
  const std::vector usual{kNF4, kInt8, kQ6K};
  // An emulator would take minutes to compile every type's kernels.
  const bool emulated = device->info().name.find("mulated") != std::string::npos;
  for (const DType type : emulated ? usual : types_where(is_quantized)) {
    const Tensor weight = tensors.weight(type, 136, round_up(192, block_of(type).values));
    const bool is_usual = std::ranges::count(usual, type) > 0;
    const Tensor dense = tensors.output(tensors.act(), weight.rows, weight.cols);
    run({ops::Copy{weight, dense}});
    for (const ops::Layout layout : {kNT, kNN}) {
      const int64_t n = layout == kNT ? weight.rows : weight.cols, k = weight.rows + weight.cols - n;
      for (const int64_t rows : is_usual ? std::vector{1, 2, 8, 33, 512} : std::vector{2, 70}) {
        SCOPED_TRACE(fmt::format("{}, {} x {} x {}", name_of(type), rows, n, k));
        const Tensor a = tensors.input(tensors.act(), rows, k);
        const ops::Matmul fused{.layout = layout, .a = a, .b = weight, .out = tensors.output(kF32, rows, n)};
        const ops::Matmul apart{.layout = layout, .a = a, .b = dense, .out = tensors.output(kF32, rows, n)};
        run({fused, apart});
        const OperandValues wanted = read_operands(*device, apart);
        const std::vector<double> tolerance =
            tolerances_of(apart, tensors.act(), wanted, wanted).at("out").values;
        const std::vector<double> got = read_matrix(*device, fused.out).values,
                                  &want = wanted.at("out").values;
        for (size_t i = 0; i < got.size(); ++i) ASSERT_NEAR(got[i], want[i], tolerance[i]) << "element " << i;
      }
    }
  }
}

TEST_F(Quantized, DequantisedBytesAreTheHostsAtAnyWaveWidth) {
  for (const DType type : {kNF4, kNF4Single, kInt8, kFp8}) {
    for (const auto& [rows, cols] : {std::pair<int64_t, int64_t>{270, 576}, {131, 172}, {33, 7}}) {
      std::vector<float> values(rows * cols);
      const HostTensor weight = random_quantized(type, rows, cols, tensors.random());
      dequantize(type, weight.data, rows, cols, 0, rows, values.data());
      std::vector<char> wanted(values.size() * size_of(tensors.act())), got(wanted.size());
      convert(kF32, values.data(), tensors.act(), wanted.data(), rows * cols);

      const Tensor to = tensors.output(tensors.act(), rows, cols);
      run({ops::Copy{device->load_weight(weight), to}});
      device->read(to, to.type, got.data());
      EXPECT_TRUE(got == wanted) << name_of(type) << ", " << rows << " x " << cols;
    }
  }
}

TEST_F(Quantized, GgufMatricesKeepTheirBytesAndValuesOnAnyRoute) {
  for (const DType type : types_where(is_gguf_type)) {
    SCOPED_TRACE(name_of(type));
    const int64_t rows = 33, cols = block_of(type).values * 3;
    std::vector<float> values(rows * cols);
    const HostTensor weight = random_quantized(type, rows, cols, tensors.random());
    dequantize(type, weight.data, rows, cols, 0, rows, values.data());
    std::vector<char> wanted(values.size() * size_of(tensors.act())), got(wanted.size());
    convert(kF32, values.data(), tensors.act(), wanted.data(), rows * cols);

    const Tensor kept = device->allocate_on_host(type, rows, cols),
                 streamed = device->allocate(type, rows, cols);
    device->write_weight(kept, weight);
    device->start_transfer(kept, streamed);
    device->finish_transfers();
    for (const Tensor& matrix : {device->load_weight(weight), streamed, kept}) {
      std::string bytes(weight.bytes(), '\0');
      device->read(matrix, type, bytes.data());
      EXPECT_TRUE(bytes == std::string_view(static_cast<const char*>(weight.data), bytes.size()));
      if (matrix.on_host) continue;
      const Tensor to = tensors.output(tensors.act(), rows, cols);
      run({ops::Copy{matrix, to}});
      device->read(to, to.type, got.data());
      EXPECT_TRUE(got == wanted);
    }
  }
}

TEST_F(Quantized, GgufPlanesAreTheSameInPartsOfAnySize) {
  for (const DType type : types_where(is_gguf_type)) {
    const int64_t count = 5 * block_of(type).values;
    std::vector<char> blocks(5 * block_of(type).bytes), whole(blocks.size()), restored(blocks.size());
    for (char& byte : blocks) byte = static_cast<char>(tensors.random().symmetric(127));
    gpu::blocks_to_planes(type, count, blocks.data(), 0, whole);
    gpu::planes_to_blocks(type, count, whole.data(), restored.data());
    EXPECT_EQ(restored, blocks) << name_of(type);
    for (const size_t size : {1, 16, 48, 200}) {
      std::vector<char> parts(blocks.size());
      for (size_t first = 0; first < parts.size(); first += size) {
        gpu::blocks_to_planes(type, count, blocks.data(), first,
                              std::span(parts).subspan(first, std::min(size, parts.size() - first)));
      }
      EXPECT_EQ(parts, whole) << name_of(type) << " in parts of " << size;
    }
  }
}

// Each block's gradients are the code's own values, shuffled, times a scale that is unlike its neighbours'.
// So a block that is cut in another place, or shares a scale with the next, gets other codes.
TEST_F(Quantized, MomentCodesAreTheHostsAtAnyWaveWidth) {
  constexpr int64_t kBlocks = 11, kCount = kBlocks * ops::kMomentBlock;
  std::vector<double> codes;
  std::vector<float> grads;
  for (int block = 0; block < kBlocks; ++block) {
    std::vector<int> order(ops::kMomentBlock);
    std::iota(order.begin(), order.end(), 0);
    tensors.random().shuffle(order);
    for (const int code : order) {
      codes.push_back(code);
      grads.push_back(std::ldexp(dynamic_code_values(true).at(code), block * 3 % 7));
    }
  }
  const auto first_step = [&](Backend& backend) {
    const ops::AdamW op{.values = backend.allocate(kF32, 1, kCount),
                        .grads = backend.allocate(kF32, 1, kCount),
                        .first_moment = backend.allocate(kU8, 1, kCount),
                        .second_moment = backend.allocate(kU8, 1, kCount),
                        .moment_scales = backend.allocate(kF32, 2, kBlocks),
                        .norm_squared = backend.allocate(kF32, 1, 1)};
    backend.write(op.grads, grads);
    backend.prepare([&] { backend.run(op); });
    backend.run(op);
    return read_operands(backend, op);
  };
  const OperandValues got = first_step(*device), wanted = first_step(*cpu);
  EXPECT_EQ(got.at("first_moment").values, codes);
  EXPECT_EQ(got.at("second_moment").values, wanted.at("second_moment").values);
  EXPECT_EQ(got.at("moment_scales").values, wanted.at("moment_scales").values);
}

TEST_F(Quantized, ANonFiniteNormLeavesValuesCodesAndScalesAlone) {
  for (const float norm_squared : {INFINITY, NAN}) {
    const ops::Op op =
        cases::AdamWCase{
            .count = 2300, .norm_squared = norm_squared, .decay = 0.5F, .working = true, .coded = true}
            .make(tensors);
    device->write(std::get<ops::AdamW>(op).grads, std::vector<float>(2300, norm_squared));
    const OperandValues before = read_operands(*device, op);
    run({op});
    const OperandValues after = read_operands(*device, op);
    for (const char* name : {"values", "first_moment", "second_moment", "moment_scales", "working"})
      EXPECT_EQ(after.at(name).values, before.at(name).values) << name;
    EXPECT_THAT(after.at("grads").values, ::testing::Each(0));
  }
}

}  // namespace
}  // namespace temper
