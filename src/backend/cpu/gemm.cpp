#include "backend/cpu/gemm.h"

#include <hwy/cache_control.h>

#include <algorithm>

#include "backend/cpu/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/gemm.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace temper::cpu::HWY_NAMESPACE {
namespace {

// b is packed as panels of [depth, kPanelCols], one after another. The last is padded to whole vectors.
static_assert(kGemmCols % kPanelCols == 0 && PackedBlock::kCols % kGemmCols == 0);

// `depth` is that of the panels, of which b may be only some rows.
template <DType kType>
void pack_rows(const Matrix& b, int64_t depth, float* packed) {
  constexpr int64_t kRowsAhead = 8;  // rows are too far apart for the hardware to prefetch
  const int64_t cols = b.cols, row_bytes = b.row_step * size_of(kType);
  for (int64_t k = 0; k < b.rows; ++k) {
    const char* const row = b.data + k * row_bytes;
    if (k + kRowsAhead < b.rows) {
      for (int64_t at = 0; at < cols * size_of(kType); at += kCacheLine)
        hwy::Prefetch(row + kRowsAhead * row_bytes + at);
    }
    for_each_vector(cols, [&](int64_t col, int64_t count) TEMPER_SIMD_LAMBDA {
      const int64_t within = col % kPanelCols;
      store(load<kType>(row + col * size_of(kType), count),
            packed + (col - within) * depth + k * kPanelCols + within);
    });
  }
}

// For a b whose columns are adjacent in memory.
template <DType kType>
void pack_columns(const Matrix& b, float* packed) {
  constexpr int64_t kSize = size_of(kType);
  const int64_t depth = b.rows, step = b.col_step * kSize;
  for (int64_t col = 0; col < b.cols; col += kLanes) {
    const int64_t lines = std::min(kLanes, b.cols - col);
    const char* const from = b.data + col * step;
    float* const to = packed + col / kPanelCols * kPanelCols * depth + col % kPanelCols;
    const bool has_next = col + 2 * kLanes <= b.cols;
    int64_t k = 0;
    for (; lines == kLanes && k + 4 <= depth; k += 4) {
      if (has_next && k * kSize % kCacheLine == 0) {
        for (int64_t line = kLanes; line < 2 * kLanes; ++line) hwy::Prefetch(from + line * step + k * kSize);
      }
      Vec rows[4];
      load_transposed<kType>(from + k * kSize, step, rows);
      TEMPER_UNROLL for (int64_t i = 0; i < 4; ++i) store(rows[i], to + (k + i) * kPanelCols);
    }
    for (; k < depth; ++k) {
      HWY_ALIGN char gathered[kLanes * sizeof(float)] = {};
      for (int64_t line = 0; line < lines; ++line)
        std::memcpy(gathered + line * kSize, from + line * step + k * kSize, kSize);
      store(load<kType>(gathered), to + k * kPanelCols);
    }
  }
}

// A quantised b passes through the L1 cache, a few of its stored rows at a time.
void pack_quantized(const Matrix& b, float* packed) {
  HWY_ALIGN float lines[kLanes * PackedBlock::kDepth];
  static_assert(PackedBlock::kCols <= PackedBlock::kDepth);
  if (b.col_step == 1) {
    for (int64_t k = 0; k < b.rows; k += kLanes) {
      pack_rows<DType::kF32>(decode(b.slice_rows(k, std::min(kLanes, b.rows - k)), lines), b.rows,
                             packed + k * kPanelCols);
    }
    return;
  }
  for (int64_t col = 0; col < b.cols; col += kLanes) {
    pack_columns<DType::kF32>(decode(b.slice_cols(col, std::min(kLanes, b.cols - col)), lines),
                              packed + col / kPanelCols * kPanelCols * b.rows + col % kPanelCols);
  }
}

template <DType kType>
void pack(const Matrix& b, float* packed) {
  b.col_step == 1 ? pack_rows<kType>(b, b.rows, packed) : pack_columns<kType>(b, packed);
}

// Scales one row of sums into the output, from `col` on.
HWY_NOINLINE void store_sums(const Product& p, int64_t row, int64_t col, const float* sums, int64_t cols) {
  float* const out = p.out.floats(row, col);
  for_each_vector(cols, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
    store(hn::MulAdd(load(sums + i), splat(p.scale), p.accumulate ? load(out + i, count) : splat(0)), out + i,
          count);
  });
}

// The tile of the output at (row, col), from a as it lies and one panel of b.
template <int64_t kVectors>
HWY_NOINLINE void multiply_tile(const Product& p, int64_t row, int64_t col, const float* panel) {
  const int64_t rows = std::min(kGemmRows, p.out.rows - row);
  const bool is_whole = rows == kGemmRows && col + kVectors * kLanes <= p.out.cols;
  const float* a[kGemmRows];
  Vec sums[kGemmRows][kVectors];
  TEMPER_UNROLL for (int64_t i = 0; i < kGemmRows; ++i) {
    a[i] = p.a.floats(row + std::min(i, rows - 1));  // a short tile repeats its last row
    TEMPER_UNROLL for (int64_t j = 0; j < kVectors; ++j) {
      sums[i][j] = splat(0);
      if (is_whole) hwy::Prefetch(p.out.floats(row + i) + col + j * kLanes);
    }
  }

  HWY_ALIGN float spilled[kGemmRows][kVectors * kLanes];
  const int64_t cols = std::min(kVectors * kLanes, p.out.cols - col);
  if (p.chained) {
    std::memset(spilled, 0, sizeof(spilled));
    for (int64_t i = 0; i < rows; ++i) std::copy_n(p.out.floats(row + i, col), cols, spilled[i]);
    TEMPER_UNROLL for (int64_t i = 0; i < kGemmRows; ++i) {
      TEMPER_UNROLL for (int64_t j = 0; j < kVectors; ++j) sums[i][j] = load(spilled[i] + j * kLanes);
    }
  }

  const int64_t step = p.a.col_step;
  const float* const end = panel + p.a.cols * kPanelCols;
  _Pragma("GCC unroll 2") for (int64_t at = 0; panel < end; panel += kPanelCols, at += step) {
    Vec b[kVectors];
    TEMPER_UNROLL for (int64_t j = 0; j < kVectors; ++j) b[j] = load(panel + j * kLanes);
    TEMPER_UNROLL for (int64_t i = 0; i < kGemmRows; ++i) {
      const Vec element = splat(a[i][at]);
      TEMPER_UNROLL for (int64_t j = 0; j < kVectors; ++j) sums[i][j] = hn::MulAdd(element, b[j], sums[i][j]);
    }
  }

  if (is_whole) {
    const Vec scale = splat(p.scale);
    const bool accumulate = p.accumulate;
    const int64_t row_step = p.out.row_step;
    float* const out = p.out.floats(row, col);
    TEMPER_UNROLL for (int64_t i = 0; i < kGemmRows; ++i) {
      TEMPER_UNROLL for (int64_t j = 0; j < kVectors; ++j) {
        float* const to = out + i * row_step + j * kLanes;
        store(hn::MulAdd(sums[i][j], scale, accumulate ? load(to) : splat(0)), to);
      }
    }
    return;
  }
  TEMPER_UNROLL for (int64_t i = 0; i < kGemmRows; ++i) {
    TEMPER_UNROLL for (int64_t j = 0; j < kVectors; ++j) store(sums[i][j], spilled[i] + j * kLanes);
  }
  for (int64_t i = 0; i < rows; ++i) store_sums(p, row + i, col, spilled[i], cols);
}

template <int64_t kVectors = kTileVectors>
HWY_INLINE void multiply_narrowest_tile(const Product& p, int64_t row, int64_t col, const float* panel) {
  if constexpr (kVectors > 1) {
    if (p.out.cols - col <= (kVectors - 1) * kLanes)
      return multiply_narrowest_tile<kVectors - 1>(p, row, col, panel);
  }
  multiply_tile<kVectors>(p, row, col, panel);
}

void multiply_in_blocks(const Product& p, void (*pack_block)(const Matrix&, float*), float* packed) {
  const int64_t depth = p.a.cols;
  const int64_t depth_step = depth_step_of(depth);
  for (int64_t first = 0; first < p.out.cols; first += PackedBlock::kCols) {
    const int64_t cols = std::min(PackedBlock::kCols, p.out.cols - first);
    for (int64_t k = 0; k < depth; k += depth_step) {
      const int64_t count = std::min(depth_step, depth - k);
      const Product block{p.a.slice_cols(k, count),
                          p.b.slice_rows(k, count).slice_cols(first, cols),
                          p.out.slice_cols(first, cols),
                          p.scale,
                          p.accumulate || (k > 0 && !p.chained),
                          p.chained};
      pack_block(block.b, packed);
      for (int64_t row = 0; row < p.out.rows; row += kGemmRows) {
        for (int64_t col = 0; col < cols; col += kPanelCols)
          multiply_narrowest_tile(block, row, col, packed + col * count);
      }
    }
  }
}

// For few rows and a b whose rows are adjacent in memory: each row of the output is a weighted sum of them.
template <DType kType>
void multiply_by_row_sums(const Product& p, float* sums) {
  const int64_t depth = p.a.cols;
  for (int64_t first = 0; first < p.out.cols; first += PackedBlock::kCols) {
    const int64_t cols = std::min(PackedBlock::kCols, p.out.cols - first);
    std::fill_n(sums, p.out.rows * PackedBlock::kCols, 0.0F);
    for (int64_t row = 0; p.chained && row < p.out.rows; ++row)
      std::copy_n(p.out.floats(row, first), cols, sums + row * PackedBlock::kCols);
    for (int64_t k = 0; k < depth; ++k) {
      const char* const b = p.b.address(k, first);
      for (int64_t row = 0; row < p.out.rows; ++row) {
        const Vec weight = splat(*p.a.floats(row, k));
        float* const sum = sums + row * PackedBlock::kCols;
        for_each_vector(cols, [&](int64_t col, int64_t count) TEMPER_SIMD_LAMBDA {
          store(hn::MulAdd(weight, load<kType>(b + col * size_of(kType), count), load(sum + col)), sum + col);
        });
      }
    }
    for (int64_t row = 0; row < p.out.rows; ++row) {
      store_sums(p, row, first, sums + row * PackedBlock::kCols, cols);
    }
  }
}

template <DType kType>
void multiply(const Product& p, float* packed) {
  if (p.out.rows <= kFewRows && p.b.col_step == 1) return multiply_by_row_sums<kType>(p, packed);
  multiply_in_blocks(p, pack<kType>, packed);
}

}  // namespace

void target_gemm(const Product& product, float* packed) {
  if (is_quantized(product.b.type)) return multiply_in_blocks(product, pack_quantized, packed);
  if (product.b.type == DType::kBF16) return multiply<DType::kBF16>(product, packed);
  if (product.b.type == DType::kF16) return multiply<DType::kF16>(product, packed);
  multiply<DType::kF32>(product, packed);
}

}  // namespace temper::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace temper::cpu {

HWY_EXPORT(target_gemm);

void gemm(const Product& product, PackedBlock& packed) {
  Product rest = product;
  if (product.out.rows <= kFewRows && product.a.col_step == 1 && product.b.col_step != 1) {
    const int64_t done = multiply_few_rows(product), left = product.out.cols - done;
    rest.b = product.b.slice_cols(done, left);
    rest.out = product.out.slice_cols(done, left);
  }
  HWY_DYNAMIC_DISPATCH(target_gemm)(rest, packed.values.data());
}

}  // namespace temper::cpu
#endif
