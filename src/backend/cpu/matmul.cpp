#include <algorithm>

#include "backend/cpu/cpu_ops.h"
#include "backend/cpu/gemm.h"
#include "base/integers.h"

namespace temper::cpu {
namespace {

struct Piece {
  Range rows;
  Range cols;
};

// Divides an output among threads. Whole columns are best, since each part of b is then packed once: strips
// of kGemmCols are dealt out in rounds, several at a time. Those too few for a last round are cut across as
// well.
class Division {
 public:
  Division(int64_t rows, int64_t cols, int64_t threads) : rows_(rows), cols_(cols), threads_(threads) {
    const int64_t strips = ceil_div(cols, kGemmCols);
    strips_each_ = strips / threads;
    rounds_ = ceil_div(strips_each_, PackedBlock::kCols / kGemmCols);
    strips_left_ = strips % threads;
    for (int64_t cuts = 2; cuts <= std::min(threads, rows / (2 * kGemmRows)); ++cuts) {
      if (last_round_cost(cuts) < last_round_cost(cuts_)) cuts_ = cuts;
    }
  }

  int64_t size() const { return rounds_ * threads_ + strips_left_ * cuts_; }

  Piece operator[](int64_t index) const {
    const int64_t round = index / threads_;
    if (round < rounds_) {
      const Range share = part(strips_each_, round, rounds_);
      return {{0, rows_}, columns(share.begin * threads_ + index % threads_ * share.size(), share.size())};
    }
    index -= rounds_ * threads_;
    // The last piece takes the odd rows, so that none is left with too few for gemm()'s blocked path.
    const int64_t cut = index % cuts_;
    const Range tiles = part(rows_ / kGemmRows, cut, cuts_);
    return {{tiles.begin * kGemmRows, cut == cuts_ - 1 ? rows_ : tiles.end * kGemmRows},
            columns(strips_each_ * threads_ + index / cuts_, 1)};
  }

 private:
  static Range part(int64_t total, int64_t index, int64_t parts) {
    return {total * index / parts, total * (index + 1) / parts};
  }

  Range columns(int64_t first_strip, int64_t strips) const {
    return {first_strip * kGemmCols, std::min(cols_, (first_strip + strips) * kGemmCols)};
  }

  int64_t last_round_cost(int64_t cuts) const {
    constexpr int64_t kPackingCost = 16;  // as many rows take as long to multiply as b takes to pack
    return ceil_div(strips_left_ * cuts, threads_) * (rows_ / cuts + kPackingCost);
  }

  int64_t rows_, cols_, threads_;
  int64_t strips_each_, rounds_, strips_left_;
  int64_t cuts_ = 1;
};

Product slice(const Product& p, const Piece& piece) {
  const auto& [rows, cols] = piece;
  return {p.a.slice_rows(rows.begin, rows.size()), p.b.slice_cols(cols.begin, cols.size()),
          p.out.slice(rows.begin, cols.begin, rows.size(), cols.size()), p.scale, p.accumulate};
}

}  // namespace

Product product_of(const ops::Matmul& op) {
  const Matrix a = Matrix::of(op.a), b = Matrix::of(op.b);
  return {op.layout == ops::Layout::kTN ? a.transposed() : a,
          op.layout == ops::Layout::kNT ? b.transposed() : b, Matrix::of(op.out), op.scale,
          op.accumulate || op.addend};
}

void run(const ops::Matmul& op, Context& context) {
  if (op.addend) run(ops::Copy{op.addend, op.out}, context);
  const Product main = product_of(op);
  const Product extra = product_of({.layout = op.layout,
                                    .a = op.extra_a,
                                    .b = op.extra_b,
                                    .out = op.out,
                                    .scale = op.scale,
                                    .accumulate = true});
  const auto multiply = blas_is_faster(main) ? blas_gemm : gemm;
  const bool is_small = op.out.rows * op.out.cols * op.depth() < kSmallProduct;
  const Division division(op.out.rows, op.out.cols, is_small ? 1 : context.pool.size());
  context.pool.for_each(division.size(), [&](int64_t index, int thread) {
    const Piece piece = division[index];
    multiply(slice(main, piece), context.scratch[thread].packed);
    if (op.extra_a) multiply(slice(extra, piece), context.scratch[thread].packed);
  });
}

}  // namespace temper::cpu
