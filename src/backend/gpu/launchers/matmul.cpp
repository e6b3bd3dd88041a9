#include "backend/gpu/launchers/matmul.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "backend/gpu/compile/tuner.h"
#include "backend/gpu/kernels/matmul.h"

namespace temper::gpu {
namespace {

// A part of k shorter than this many steps costs more in partial results than it gains.
constexpr int64_t kMinStepsPerSplit = 4;
// Parts of k start on multiples of this, which every large shape's steps divide.
constexpr int kSplitUnit = 64;
// Products with a smaller weight are not worth tuning for.
constexpr int64_t kLeastTunedWeight = 1 << 20;

MatmulKind kind_of(const Tensor& out) {
  if (out.cols <= 64) return MatmulKind::kFewColumns;
  return out.rows <= 64 ? MatmulKind::kFewRows : MatmulKind::kLarge;
}

KernelSpec kernel_for(const ops::Matmul& op, const MatmulShape& shape, int wave) {
  return {"matmul.h", "matmul", shape.waves_m * shape.waves_n * wave,
          matmul_constants(shape, op.layout, op.b.type)};
}

// Room for the partial results of as many groups as any kind of product is split into, on either kind of
// tile.
Tensor partials_for(Queue& queue) {
  int64_t floats = 0;
  for (const MatmulKind kind : {MatmulKind::kLarge, MatmulKind::kFewRows, MatmulKind::kFewColumns}) {
    for (const bool plain_tiles : {false, true}) {
      const MatmulShape shape = matmul_shapes(queue.chip, kind, plain_tiles).front();
      floats = std::max(floats, int64_t{shape.groups_per_unit} * shape.block_m * shape.block_n);
    }
  }
  return queue.scratch(DType::kF32, 1, floats * queue.chip.compute_units);
}

int64_t depth_of_parts(const Chip& chip, const ops::Matmul& op, const MatmulShape& shape) {
  const int64_t wanted = int64_t{shape.groups_per_unit} * chip.compute_units / blocks_of(op.out, shape);
  const int64_t most = ceil_div(op.depth(), shape.block_k) / kMinStepsPerSplit;
  return round_up(ceil_div(op.depth(), std::max<int64_t>(1, std::min(wanted, most))),
                  std::max(kSplitUnit, shape.block_k));
}

// The product in blocks of `shape`. How k is split depends on `usual` alone, so the result does not depend on
// `shape`.
void launch_matmul(Queue& queue, const ops::Matmul& op, const MatmulShape& shape, const MatmulShape& usual) {
  const Chip& chip = queue.chip;
  const int64_t m = op.out.rows;
  const int64_t n = op.out.cols;
  const int64_t part_k = depth_of_parts(chip, op, usual);
  const int64_t splits = ceil_div(op.depth(), part_k);

  Tensor partials = partials_for(queue);
  partials.stride = round_up(n, kRowAlignment);
  const MatmulParams params{.codes = codes_params(op.b),
                            .a_stride = op.a.stride,
                            .b_stride = op.b.stride,
                            .extra_a_stride = op.extra_a.stride,
                            .extra_b_stride = op.extra_b.stride,
                            .out_stride = op.out.stride,
                            .partial_stride = partials.stride,
                            .m = static_cast<int>(m),
                            .n = static_cast<int>(n),
                            .k = static_cast<int>(op.depth()),
                            .extra_k = static_cast<int>(op.extra_depth()),
                            .splits = static_cast<int>(splits),
                            .part_k = static_cast<int>(part_k),
                            .accumulate = op.accumulate,
                            .scale = op.scale};
  const int64_t operations = round_up(m, 16) * round_up(n, 16) * (op.depth() + op.extra_depth());
  queue.launch({kernel_for(op, shape, chip.wave), {blocks_of(op.out, shape), splits}, operations}, params,
               {in(op.a), in(op.b), in(either(op.extra_a, op.a)), in(either(op.extra_b, op.a)), out(op.out),
                out(partials)});
  launch_sum_of_slices(queue, {partials, op.out, op.accumulate}, splits > 1 ? splits : 0, op.scale);
}

// The timed product has 256 x 256 results for each compute unit: 4 GFLOP on an M1, 35 on an H100. Its last
// rows and its extra product take the kernels' other paths too.
ops::Matmul timed_product(const Chip& chip, Problem& problem, ops::Layout layout, DType weight, DType out) {
  constexpr int64_t kDepth = 2048, kExtraDepth = 16;
  const int64_t m = layout == ops::Layout::kTN ? 1024 - 8 : 1024 - 3;
  const int64_t n =
      std::min<int64_t>(round_up(int64_t{64} * chip.compute_units, 256), out == DType::kF32 ? 7680 : 9216);
  const auto first = [&](int64_t k) {
    return layout == ops::Layout::kTN ? problem.input(DType::kBF16, k, m) : problem.input(DType::kBF16, m, k);
  };
  const auto second = [&](DType type, int64_t k) {
    return layout == ops::Layout::kNT ? problem.input(type, n, k) : problem.input(type, k, n);
  };
  return {layout,
          first(kDepth),
          second(weight, kDepth),
          first(kExtraDepth),
          second(DType::kBF16, kExtraDepth),
          problem.output(out, m, n)};
}

std::string name_of_contest(ops::Layout layout, DType weight, DType out) {
  return fmt::format("matmul {} {} {}", static_cast<int>(layout), weight_type(weight), static_cast<int>(out));
}

Contest contest_of_products(const Chip& chip, ops::Layout layout, DType weight, DType out) {
  const auto shapes = matmul_shapes(chip, MatmulKind::kLarge, false);
  return {name_of_contest(layout, weight, out), shapes.size(),
          [=](Queue& queue, Problem& problem, size_t index) {
            MatmulShape shape = shapes[index];
            shape.groups_per_unit = 0;  // so that k is not split, and the partial results are not touched
            launch_matmul(queue, timed_product(queue.chip, problem, layout, weight, out), shape, shape);
          }};
}

// Which of `count` shapes to use. Like the kernel, that must not depend on the number of tokens, which is k
// in TN.
size_t choose_shape(const Queue& queue, const ops::Matmul& op, size_t count) {
  using enum ops::Layout;
  if (count == 1) return 0;
  if (const auto forced = forced_matmul_shape(queue, count)) return *forced;
  const Tensor& weight = op.layout == kTN ? op.out : op.b;
  if (queue.gpu == nullptr || weight.rows * weight.cols < kLeastTunedWeight) return 0;
  return tuned_shape(*queue.gpu, name_of_contest(op.layout, op.b.type, op.out.type), [&] {
    const auto contest = [&](ops::Layout layout) {
      return contest_of_products(queue.chip, layout, op.b.type, op.out.type);
    };
    // Training needs both of these.
    if (op.layout != kTN && op.out.type == DType::kBF16) return std::vector{contest(kNT), contest(kNN)};
    return std::vector{contest(op.layout)};
  });
}

}  // namespace

int64_t blocks_of(const Tensor& out, const MatmulShape& shape) {
  return ceil_div(out.rows, shape.block_m) * ceil_div(out.cols, shape.block_n);
}

std::vector<Constant> matmul_constants(const MatmulShape& shape, ops::Layout layout, DType weight) {
  return {{"BLOCK_M", shape.block_m},
          {"BLOCK_N", shape.block_n},
          {"BLOCK_K", shape.block_k},
          {"TILE_DEPTH", shape.tile_depth},
          {"WAVES_M", shape.waves_m},
          {"WAVES_N", shape.waves_n},
          {"STAGES", shape.stages},
          {"VIA_REGISTERS", shape.via_registers},
          {"WEIGHT_TYPE", weight_type(weight)},
          {"A_K_FIRST", layout == ops::Layout::kTN},
          {"B_K_FIRST", layout != ops::Layout::kNT}};
}

std::optional<size_t> forced_matmul_shape(const Queue& queue, size_t count) {
  return forced_shape(queue, "TEMPER_GEMM_SHAPE", count);
}

void launch_op(Queue& queue, const ops::Matmul& op) {
  if (op.addend) {
    ops::Matmul in_place = op;
    in_place.accumulate = true;
    launch_op(queue, ops::Copy{std::exchange(in_place.addend, {}), op.out});
    return launch_op(queue, in_place);
  }
  const auto shapes = matmul_shapes(queue.chip, kind_of(op.out), queue.plain_tiles);
  launch_matmul(queue, op, shapes[choose_shape(queue, op, shapes.size())], shapes.front());
}

}  // namespace temper::gpu
