#include "backend/cpu/float_product.h"

#include <hwy/cache_control.h>

#include <algorithm>

#include "backend/cpu/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/float_product.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/simd.h"

// The terms are cut into parts. In a part, each lane has a chain of multiply-adds that starts from zero, and
// the element is the sum of all chains in order. A last vector is filled up with zeros.
HWY_BEFORE_NAMESPACE();
namespace temper::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kLongestPart = 1536;

int64_t part_length(int64_t depth) {
  return round_up(ceil_div(depth, ceil_div(depth, kLongestPart)), kLanes);
}

constexpr int64_t kStreams = 4;

// kRows rows from `row` on, with kStreams rows of the weight that are `apart` from each other.
template <DType kType, int64_t kRows>
HWY_INLINE void multiply_by_dots(const FloatProduct& p, int64_t row, int64_t col, int64_t apart,
                                 int64_t part) {
  constexpr int64_t kBytesAhead = 1024;
  const char* weights[kStreams];
  const float* x[kRows];
  TEMPER_UNROLL for (int64_t j = 0; j < kStreams; ++j) weights[j] =
      p.weight.address(std::min(col + j * apart, p.out.cols - 1));
  TEMPER_UNROLL for (int64_t i = 0; i < kRows; ++i) x[i] = p.x.floats(std::min(row + i, p.x.rows - 1));
  float totals[kRows * kStreams] = {};
  for (int64_t begin = 0; begin < p.x.cols; begin += part) {
    Vec sums[kRows][kStreams];
    TEMPER_UNROLL for (auto& of_row : sums) { TEMPER_UNROLL for (Vec& sum : of_row) sum = splat(0); }
    for_each_vector(std::min(part, p.x.cols - begin), [&](int64_t k, int64_t count) TEMPER_SIMD_LAMBDA {
      Vec inputs[kRows];
      TEMPER_UNROLL for (int64_t i = 0; i < kRows; ++i) inputs[i] = load(x[i] + begin + k, count);
      TEMPER_UNROLL for (int64_t j = 0; j < kStreams; ++j) {
        const char* const from = weights[j] + (begin + k) * size_of(kType);
        hwy::Prefetch(from + kBytesAhead);
        const Vec weight = load<kType>(from, count);
        TEMPER_UNROLL for (int64_t i = 0; i < kRows; ++i) sums[i][j] =
            hn::MulAdd(inputs[i], weight, sums[i][j]);
      }
    });
    HWY_ALIGN float chains[kRows * kStreams][kLanes];
    TEMPER_UNROLL for (int64_t i = 0; i < kRows; ++i) {
      TEMPER_UNROLL for (int64_t j = 0; j < kStreams; ++j) store(sums[i][j], chains[i * kStreams + j]);
    }
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      _Pragma("GCC unroll 12") for (int64_t i = 0; i < kRows * kStreams; ++i) totals[i] += chains[i][lane];
    }
  }
  for (int64_t i = 0; i < std::min(kRows, p.x.rows - row); ++i) {
    for (int64_t j = 0; j < kStreams && col + j * apart < p.out.cols; ++j)
      *p.out.floats(row + i, col + j * apart) = totals[i * kStreams + j];
  }
}

// Each stream works through a run of the weight's rows of its own, since memory is fastest in long streams.
template <DType kType, int64_t kRows>
HWY_NOINLINE void multiply_by_dots(const FloatProduct& p) {
  const int64_t run = ceil_div(p.out.cols, kStreams), part = part_length(p.x.cols);
  for (int64_t col = 0; col < run; ++col) {
    for (int64_t row = 0; row < p.x.rows; row += kRows)
      multiply_by_dots<kType, kRows>(p, row, col, run, part);
  }
}

// A panel holds a part of kPanelCols rows of the weight, as [lane, term of its chain, kPanelCols]. A gap
// after each chain keeps them from competing for the same sets of the cache.
int64_t chain_stride(int64_t terms) { return terms * kPanelCols + kCacheLine / sizeof(float); }
static_assert(kGemmCols * kLongestPart + kGemmCols / kPanelCols * kLanes * kCacheLine <=
              PackedBlock::kDepth * PackedBlock::kCols);

// kLanes columns of a panel, from up to as many rows of the weight.
template <DType kType>
void pack_stripe(const Matrix& weight, int64_t terms, float* to) {
  constexpr int64_t kSize = size_of(kType), kAtOnce = std::min<int64_t>(kLanes, 4);
  const int64_t step = weight.row_step * kSize, stride = chain_stride(terms);
  HWY_ALIGN float square[kLanes + 3][kLanes] = {};  // one lane is read as four too
  for (int64_t k = 0; k < weight.cols; k += kLanes, to += kPanelCols) {
    // Each line of the cache is read once, since those of a stripe may evict each other.
    for (int64_t row = 0; row < weight.rows; ++row) {
      const char* const from = weight.data + row * step + k * kSize;
      prefetch_to_l2(from + kLanes * step);
      store(load<kType>(from, weight.cols - k), square[row]);
    }
    TEMPER_UNROLL for (int64_t lane = 0; lane < kLanes; lane += kAtOnce) {
      Vec four[4];
      load_transposed<DType::kF32>(reinterpret_cast<const char*>(square) + lane * sizeof(float),
                                   sizeof(square[0]), four);
      TEMPER_UNROLL for (int64_t i = 0; i < kAtOnce; ++i) store(four[i], to + (lane + i) * stride);
    }
  }
}

// Adds a part's chains to the totals, which are [kGemmRows, kPanelCols].
HWY_NOINLINE void multiply_panel(const float* x, const float* panel, int64_t terms, float* totals) {
  constexpr int64_t kInputsAhead = 192;
  for (int64_t lane = 0; lane < kLanes; ++lane) {
    Vec sums[kGemmRows][kTileVectors];
    TEMPER_UNROLL for (auto& of_row : sums) { TEMPER_UNROLL for (Vec& sum : of_row) sum = splat(0); }
    const float* weights = panel + lane * chain_stride(terms);
    const float* const end = x + terms * kGemmRows;
    _Pragma("GCC unroll 2") for (; x != end; x += kGemmRows, weights += kPanelCols) {
      hwy::Prefetch(x + kInputsAhead);
      Vec b[kTileVectors];
      TEMPER_UNROLL for (int64_t j = 0; j < kTileVectors; ++j) b[j] = load(weights + j * kLanes);
      TEMPER_UNROLL for (int64_t i = 0; i < kGemmRows; ++i) {
        const Vec input = splat(x[i]);
        TEMPER_UNROLL for (int64_t j = 0; j < kTileVectors; ++j) sums[i][j] =
            hn::MulAdd(input, b[j], sums[i][j]);
      }
    }
    float* row = totals;
    TEMPER_UNROLL for (int64_t i = 0; i < kGemmRows; ++i, row += kPanelCols) {
      TEMPER_UNROLL for (int64_t j = 0; j < kTileVectors; ++j)
          store(hn::Add(load(row + j * kLanes), sums[i][j]), row + j * kLanes);
    }
  }
}

// A part of up to kGemmCols columns of the output, from `first` on.
void multiply_panels(const FloatProduct& p, int64_t first, int64_t begin, int64_t terms,
                     const float* panels) {
  const int64_t end = std::min(p.out.cols, first + kGemmCols);
  for (int64_t row = 0; row < p.x.rows; row += kGemmRows) {
    const float* const x = p.reordered + reordered_size(row, p.x.cols) + begin * kGemmRows;
    const int64_t rows = std::min(kGemmRows, p.x.rows - row);
    for (int64_t col = first; col < end; col += kPanelCols) {
      const int64_t cols = std::min(kPanelCols, end - col);
      HWY_ALIGN float totals[kGemmRows][kPanelCols];
      for (int64_t i = 0; i < kGemmRows; ++i) {
        TEMPER_UNROLL for (int64_t j = 0; j < kPanelCols; j += kLanes) store(
            begin > 0 && i < rows && j < cols ? load(p.out.floats(row + i, col + j), cols - j) : splat(0),
            totals[i] + j);
      }
      multiply_panel(x, panels + (col - first) / kPanelCols * kLanes * chain_stride(terms), terms, totals[0]);
      for (int64_t i = 0; i < rows; ++i) {
        for (int64_t j = 0; j < cols; j += kLanes)
          store(load(totals[i] + j), p.out.floats(row + i, col + j), cols - j);
      }
    }
  }
}

template <DType kType>
void multiply(const FloatProduct& p, float* panels) {
  if (p.x.rows == 1) return multiply_by_dots<kType, 1>(p);
  if (p.x.rows <= kMostDottedRows) return multiply_by_dots<kType, 3>(p);
  const int64_t part = part_length(p.x.cols);
  for (int64_t begin = 0; begin < p.x.cols; begin += part) {
    const int64_t length = std::min(part, p.x.cols - begin), terms = ceil_div(length, kLanes);
    for (int64_t first = 0; first < p.out.cols; first += kGemmCols) {
      for (int64_t col = 0; col < kGemmCols && first + col < p.out.cols; col += kLanes) {
        pack_stripe<kType>(
            p.weight.slice(first + col, begin, std::min(kLanes, p.out.cols - first - col), length), terms,
            panels + col / kPanelCols * kLanes * chain_stride(terms) + col % kPanelCols);
      }
      multiply_panels(p, first, begin, terms, panels);
    }
  }
}

}  // namespace

// As [part, lane, term of its chain, kGemmRows].
void target_reorder_row(const Matrix& x, int64_t row, float* reordered) {
  const int64_t part = part_length(x.cols);
  float* to = reordered + reordered_size(row - row % kGemmRows, x.cols) + row % kGemmRows;
  for (int64_t begin = 0; begin < x.cols; begin += part) {
    const float* const from = x.floats(row, begin);
    const int64_t length = std::min(part, x.cols - begin), padded = round_up(length, kLanes);
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      for (int64_t k = lane; k < padded; k += kLanes, to += kGemmRows) *to = k < length ? from[k] : 0;
    }
  }
}

void target_multiply_floats(const FloatProduct& product, float* panels) {
  if (product.weight.type == DType::kBF16) return multiply<DType::kBF16>(product, panels);
  if (product.weight.type == DType::kF16) return multiply<DType::kF16>(product, panels);
  multiply<DType::kF32>(product, panels);
}

}  // namespace temper::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace temper::cpu {

HWY_EXPORT(target_reorder_row);
HWY_EXPORT(target_multiply_floats);

void reorder_row(const Matrix& x, int64_t row, float* reordered) {
  HWY_DYNAMIC_DISPATCH(target_reorder_row)(x, row, reordered);
}

void multiply_floats(const FloatProduct& product, PackedBlock& packed) {
  HWY_DYNAMIC_DISPATCH(target_multiply_floats)(product, packed.values.data());
}

}  // namespace temper::cpu
#endif
