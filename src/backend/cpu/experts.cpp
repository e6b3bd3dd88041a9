#include <algorithm>

#include "backend/cpu/projection.h"
#include "backend/cpu/routing.h"
#include "backend/cpu/rows.h"

namespace temper::cpu {
namespace {

// A task gathers this many of an expert's rows at a time.
constexpr int64_t kGatheredRows = 40 * kGemmRows;

Matrix expert_of(const Tensor& all, int64_t experts, int64_t expert) {
  return Matrix::of(all).slice_rows(expert * (all.rows / experts), all.rows / experts);
}

void check_expert_rows(const ops::ExpertRows& rows, const Tensor& wide, int64_t routes) {
  const int32_t* const starts = integers(rows.starts);
  if (starts[0] != 0 || starts[rows.experts()] != routes ||
      !std::is_sorted(starts, starts + rows.starts.cols))
    fail("the experts' starts must rise from 0 to {}", routes);
  if (rows.tokens) checked_indices("the experts' tokens", rows.tokens, wide.rows);
}

// Calls visit(expert, columns, first row, those rows of `wide`, packed) for the rows of each expert in turn,
// and for strips of `cols` where the experts are too few to keep the threads busy.
template <class Visit>
void for_each_expert(Context& context, const ops::ExpertRows& rows, const Tensor& wide, int64_t cols,
                     const Visit& visit) {
  const int64_t wanted_strips = ceil_div(4 * int64_t{context.pool.size()}, rows.experts());
  const int64_t width = round_up(ceil_div(cols, wanted_strips), kGemmCols), strips = ceil_div(cols, width);
  context.pool.for_each(rows.experts() * strips, [&](int64_t task, int thread) {
    const int64_t expert = task / strips, col = task % strips * width,
                  end = integers(rows.starts)[expert + 1];
    ThreadScratch& scratch = context.scratch[thread];
    for (int64_t first = integers(rows.starts)[expert]; first < end; first += kGatheredRows) {
      const int64_t count = std::min(kGatheredRows, end - first);
      const Matrix part = rows.tokens ? Matrix::of(scratch.values.data(), count, wide.cols, wide.cols)
                                      : Matrix::of(wide).slice_rows(first, count);
      for (int64_t i = 0; rows.tokens && i < count; ++i)
        std::copy_n(floats(wide, integers(rows.tokens)[first + i]), wide.cols, part.floats(i));
      visit(expert, Range{col, std::min(cols, col + width)}, first, part, scratch.packed);
    }
  });
}

// ExpertProject's routes in the order of their experts, with copies of their inputs in that order.
class SortedProjections {
 public:
  SortedProjections(const ops::ExpertProject& op, Context& context)
      : op_(op),
        context_(context),
        routes_(context.routes.data()),
        starts_(routes_ + op.out.rows),
        active_(starts_ + op.experts + 1),
        x_(Matrix::of(context.normed.data(), op.out.rows, op.x.cols, op.x.cols)),
        lora_down_(Matrix::of(x_.floats(x_.rows), op.out.rows, op.lora_down.cols, op.lora_down.cols)) {
    sort_by_expert(op.choices, op.experts, starts_, routes_);
    for (int32_t expert = 0; expert < op.experts; ++expert) {
      if (starts_[expert + 1] > starts_[expert]) active_[active_count_++] = expert;
    }
    for_each_row(context, {.rows = x_.rows, .cols = x_.cols}, [&](int64_t row) { prepare(row); });
  }

  int64_t active_count() const { return active_count_; }

  Projection projection(int64_t active) const {
    const int64_t expert = active_[active], first = starts_[expert];
    Projection one{.input = input_of(expert),
                   .bias = op_.bias ? floats(op_.bias, expert) : nullptr,
                   .lora_scale = op_.lora_scale,
                   .gate = op_.gate,
                   .out = Matrix::of(op_.out),
                   .out_rows = routes_ + first};
    for (int64_t p = 0; p < 2 && op_.weights[p]; ++p) {
      const Matrix weight = expert_of(op_.weights[p], op_.experts, expert);
      one.parts[p].weight = weight;
      if (!op_.lora_b) continue;
      one.parts[p].lora_down = lora_down_.slice_rows(first, one.input.exact.rows);
      one.parts[p].lora_b =
          expert_of(op_.lora_b, op_.experts, expert).slice_rows(p * weight.rows, weight.rows);
    }
    return one;
  }

 private:
  ProjectedInput input_of(int64_t expert) const {
    const int64_t first = starts_[expert];
    return ProjectedInput::in(context_, op_.weights, x_.slice_rows(first, starts_[expert + 1] - first), first,
                              expert);
  }

  void prepare(int64_t row) const {
    const int64_t route = routes_[row], used = op_.choices.cols;
    const float* const x = floats(op_.x, route / op_.routes_of_input());
    if (op_.norm_weight) {
      row_kernels().rms_norm(x, floats(op_.norm_weight), op_.epsilon, x_.floats(row), x_.cols);
    } else {
      std::copy_n(x, x_.cols, x_.floats(row));
    }
    if (op_.lora_down) std::copy_n(floats(op_.lora_down, route), lora_down_.cols, lora_down_.floats(row));
    const int64_t expert = integer_row(op_.choices, route / used)[route % used];
    input_of(expert).prepare(row - starts_[expert]);
  }

  const ops::ExpertProject& op_;
  Context& context_;
  int32_t *routes_, *starts_;
  int32_t* active_;  // the experts that have any route
  int64_t active_count_ = 0;
  Matrix x_, lora_down_;
};

}  // namespace

void reserve_for(const ops::ExpertMatmul& op, Context& context) {
  reserve_on_each_thread(context, kGatheredRows * op.a.cols);
}

void run(const ops::ExpertMatmul& op, Context& context) {
  check_expert_rows(op.rows, op.a, op.out.rows);
  const bool transposed = op.layout == ops::Layout::kNT;
  for_each_expert(
      context, op.rows, op.a, op.out.cols,
      [&](int64_t expert, Range cols, int64_t first, const Matrix& a, PackedBlock& packed) {
        const auto factor = [&](const Tensor& all, int64_t offset) {
          const Matrix own = expert_of(all, op.rows.experts(), expert);
          return (transposed ? own.transposed() : own).slice_cols(offset + cols.begin, cols.size());
        };
        const Matrix out = Matrix::of(op.out).slice(first, cols.begin, a.rows, cols.size());
        const Product main{a, factor(op.b, 0), out, op.scale, op.accumulate};
        (blas_is_faster(main) ? blas_gemm : gemm)(main, packed);
        if (op.extra_a) {
          gemm({Matrix::of(op.extra_a).slice_rows(first, a.rows), factor(op.extra_b, op.extra_offset), out,
                op.scale, /*accumulate=*/true},
               packed);
        }
        for (int64_t i = 0; op.bias && i < out.rows; ++i)
          row_kernels().add_scaled(floats(op.bias, expert, cols.begin), op.scale, out.floats(i), out.cols);
      });
}

void reserve_for(const ops::ExpertLoraGradient& op, Context& context) {
  reserve_on_each_thread(context, kGatheredRows * op.wide.cols);
}

void run(const ops::ExpertLoraGradient& op, Context& context) {
  check_expert_rows(op.rows, op.wide, op.thin.rows);
  for_each_expert(
      context, op.rows, op.wide, op.wide.cols,
      [&](int64_t expert, Range cols, int64_t first, const Matrix& rows, PackedBlock& packed) {
        const Matrix wide = rows.slice_cols(cols.begin, cols.size());
        const Matrix thin = Matrix::of(op.thin).slice_rows(first, rows.rows);
        const Matrix grad = expert_of(op.grad, op.rows.experts(), expert);
        gemm(op.of_b ? Product{wide.transposed(), thin, grad.slice_rows(cols.begin, wide.cols), 1, true}
                     : Product{thin.transposed(), wide, grad.slice_cols(cols.begin, wide.cols), 1, true},
             packed);
      });
}

void run(const ops::ExpertSwiGluBackward& op, Context& context) {
  const RowKernels& kernels = row_kernels();
  const int64_t width = op.hidden.cols, used = op.rows.cols;
  for_each_row(context, op.hidden, [&](int64_t route) {
    const int64_t row = integer_row(op.rows, route / used)[route % used];
    if (row < 0 || row >= op.hidden.rows) fail("expert_swiglu_backward: there is no row {}", row);
    const float weight = *floats(op.weights, route / used, route % used);
    float *const gate = floats(op.gate_up, row), *const up = gate + width,
                 *const hidden = floats(op.hidden, row);
    *floats(op.grad_weights, route / used, route % used) =
        static_cast<float>(long_sum({0, width}, [&](int64_t at, int64_t count) {
          std::array<float, kSumLength> result;
          kernels.swiglu_backward(op.activation, gate + at, up + at, hidden + at, gate + at, up + at,
                                  result.data(), count);
          const float dot = kernels.dot(hidden + at, result.data(), count);
          std::copy_n(result.data(), count, hidden + at);
          return dot;
        }));
    kernels.scale(gate, weight, 2 * width);
    kernels.scale(hidden, weight, width);
    if (op.lora_down) kernels.scale(floats(op.lora_down, row), weight, op.lora_down.cols);
  });
}

void reserve_for(const ops::ExpertProject& op, Context& context) {
  context.routes.reserve(op.out.rows + 2 * op.experts + 1);
  context.normed.reserve(op.out.rows * (op.x.cols + op.lora_down.cols));
  ProjectedInput::reserve(context, op.weights, op.out.rows, op.experts);
}

void run(const ops::ExpertProject& op, Context& context) {
  const SortedProjections sorted(op, context);
  const int64_t cols = op.out.cols;
  const int64_t width = projected_tile_cols(cols * sorted.active_count(), context.pool.size());
  const int64_t across = ceil_div(cols, width);
  for_each_tile(context, sorted.active_count() * across, op.out.rows * cols * op.x.cols,
                [&](int64_t tile, ThreadScratch& scratch) {
                  const Projection projection = sorted.projection(tile / across);
                  const int64_t rows = projection.input.exact.rows, col = tile % across * width;
                  for (int64_t row = 0; row < rows; row += kMostTileRows) {
                    projection.finish_tile({row, std::min(rows, row + kMostTileRows)},
                                           {col, std::min(cols, col + width)}, scratch);
                  }
                });
}

}  // namespace temper::cpu
