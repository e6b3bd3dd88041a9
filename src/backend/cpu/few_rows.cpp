// Compiled with -ffp-contract=off, as decode.cpp is.
#include <algorithm>

#include "backend/cpu/gemm.h"
#include "backend/cpu/simd_targets.h"
#include "quant/codec.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/few_rows.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/e4m3.h"
#include "backend/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace temper::cpu::HWY_NAMESPACE {
namespace {

// Each sum is one chain of multiply-adds, so several vectors of columns go at once to hide their latency.
constexpr int64_t kStripes = kLanes == 4 ? 4 : 2;
constexpr int64_t kColumns = kStripes * kLanes;

template <DType kType>
constexpr int kValuesPerWord = kType == DType::kNF4  ? 8
                               : is_quantized(kType) ? 4
                                                     : 1;

// NF4's 16 values. look_up_four() gives those of the first (0) or last (1) four codes of each word.
class Nf4Values {
 public:
#if HWY_TARGET == HWY_SCALAR || HWY_MAX_BYTES == 64
  void read(const char* values) { load_table(values, 1, table_); }

  HWY_INLINE void look_up_four(Words words, int half, Vec* to) const {
    TEMPER_UNROLL for (int i = 0; i < 4; ++i) to[i] =
        look_up(table_, hn::ShiftRightSame(words, 16 * half + 4 * (i ^ 1)));
  }

 private:
  Vec table_[kTableVectors];
#else
  // No vector holds all the values, but 128 bits hold one byte of each.
  void read(const char* values) {
    for (int i = 0; i < 64; ++i) planes_[i % 4][i / 4] = value_at<uint8_t>(values, i);
  }

  HWY_INLINE void look_up_four(Words words, int half, Vec* to) const {
    // In each 128 bits, word i gets code i of all four words.
    alignas(16) static constexpr uint32_t kPlaces[2][4]{{0x0C080400, 0x0C080400, 0x0D090501, 0x0D090501},
                                                        {0x0E0A0602, 0x0E0A0602, 0x0F0B0703, 0x0F0B0703}};
    alignas(16) static constexpr uint32_t kShifts[4]{4, 0, 4, 0};
    const hn::Repartition<uint8_t, Tag> bytes;
    const hn::Repartition<uint16_t, Tag> pairs;
    const Words placed = hn::TableLookupBytes(words, hn::LoadDup128(kWordTag, kPlaces[half]));
    const auto codes =
        hn::And(hn::BitCast(bytes, hn::Shr(placed, hn::LoadDup128(kWordTag, kShifts))), hn::Set(bytes, 15));
    const auto plane = [&](int i) TEMPER_SIMD_LAMBDA {
      return hn::TableLookupBytes(hn::LoadDup128(bytes, planes_[i]), codes);
    };
    const auto join = [&](auto low, auto high, Vec* two) TEMPER_SIMD_LAMBDA {
      two[0] = hn::BitCast(kTag, hn::InterleaveLower(pairs, low, high));
      two[1] = hn::BitCast(kTag, hn::InterleaveUpper(pairs, low, high));
    };
    join(hn::ZipLower(pairs, plane(0), plane(1)), hn::ZipLower(pairs, plane(2), plane(3)), to);
    join(hn::ZipUpper(pairs, plane(0), plane(1)), hn::ZipUpper(pairs, plane(2), plane(3)), to + 2);
  }

 private:
  alignas(16) uint8_t planes_[4][16];
#endif
};

// kColumns rows of the stored matrix, with the values that decode() gives. kNF4 stands for both its kinds.
template <DType kType>
class Columns {
 public:
  static constexpr int64_t kValuesPerLoad = 4 * kValuesPerWord<kType>;
  static constexpr int kValuesAtOnce = kType == DType::kNF4 ? 4 : 1;

  Columns(const Matrix& b, int64_t col) : b_(b), first_(b.whole.first + col * b.col_step) {
    if constexpr (is_quantized(kType)) layout_ = quantized_layout(b.type, b.whole.rows, b.whole.cols);
    if constexpr (kType == DType::kNF4) {
      start = b.data + first_ / 2;
      step = b.col_step / 2;
      nf4_.read(b.data + layout_.tables + kValuesAt * sizeof(float));
    } else if constexpr (kType == DType::kInt8) {
      const int64_t row = first_ / b.whole.cols;
      step = int8_row_bytes(b.whole.cols);
      start = b.data + row * step + first_ % b.whole.cols;
      std::memcpy(scales_[0], b.data + layout_.scales + row * sizeof(float), sizeof(scales_[0]));
    } else if constexpr (kType == DType::kFp8) {
      step = fp8_row_bytes(b.whole.cols);
      start = b.data + first_ / b.whole.cols * step + first_ % b.whole.cols;
    } else {
      start = b.address(0, col);
      step = b.col_step * size_of(kType);
    }
  }

  // Comes before the values from `begin` to `end`, which are at most PackedBlock::kDepth.
  HWY_INLINE void prepare([[maybe_unused]] int64_t begin, [[maybe_unused]] int64_t end) {
    if constexpr (kType == DType::kNF4) {
      first_block_ = begin / kQuantizedBlock;
      const int64_t blocks = (end - 1) / kQuantizedBlock - first_block_ + 1;
      for (int64_t col = 0; col < kColumns; ++col) {
        const int64_t block = (first_ + col * b_.col_step) / kQuantizedBlock + first_block_;
        for (int64_t i = 0; i < blocks; ++i)
          scales_[i][col] = nf4_scale(b_.type, b_.data, layout_, block + i);
      }
    } else if constexpr (kType == DType::kFp8) {
      first_block_ = begin / kFp8Block;
      for (int64_t col = 0; col < kColumns; ++col) {
        const int64_t block = (start - b_.data + col * step) / kFp8Block;
        for (int64_t i = first_block_; i * kFp8Block < end; ++i)
          scales_[i - first_block_][col] = value_at<float>(b_.data + layout_.scales, block + i);
      }
    }
  }

  // kValuesAtOnce values, from `first` on, of words that were loaded at `depth`.
  HWY_INLINE void values(Words words, [[maybe_unused]] int first, [[maybe_unused]] int64_t stripe,
                         [[maybe_unused]] int64_t depth, Vec* to) const {
    if constexpr (kType == DType::kNF4) {
      const Vec scale = load(scales_[depth / kQuantizedBlock - first_block_] + stripe * kLanes);
      nf4_.look_up_four(words, first / 4, to);
      TEMPER_UNROLL for (int i = 0; i < 4; ++i) to[i] = hn::Mul(to[i], scale);
    } else if constexpr (kType == DType::kInt8) {
      *to = hn::Mul(widen_signed_bytes(words, first), load(scales_[0] + stripe * kLanes));
    } else if constexpr (kType == DType::kFp8) {
      *to = hn::Mul(widen_e4m3(words, first),
                    load(scales_[depth / kFp8Block - first_block_] + stripe * kLanes));
    } else {
      *to = hn::BitCast(kTag, words);
    }
  }

  const char* start;
  int64_t step;  // bytes from one column to the next

 private:
  Matrix b_;
  int64_t first_;
  QuantizedLayout layout_{};
  int64_t first_block_ = 0;
  Nf4Values nf4_;
  HWY_ALIGN float scales_[PackedBlock::kDepth / kQuantizedBlock + 1][kColumns];
};

// Passes kColumns lines through the L1 cache, a piece of each at a time. Where they lie, their stride is
// often a power of two, at which they would evict each other.
class Stage {
 public:
  static constexpr int64_t kStride = 512;

  // All in bytes. The length is a multiple of 16.
  Stage(const char* start, int64_t step, int64_t length)
      : start_(start),
        step_(step),
        length_(length),
        pieces_(ceil_div(length, kStride)),
        width_(round_up(ceil_div(length, pieces_), kCacheLine)) {}

  // The next 16 bytes of the first line. Meanwhile as many bytes of a later piece are asked for.
  HWY_INLINE const char* next() {
    if (within_ == filled_) refill();
    for (owed_ += 16 * kColumns; owed_ > 0; owed_ -= width_, ahead_ += step_) {
      for (int64_t at = 0; at < width_; at += kCacheLine) prefetch_to_l2(ahead_ + at);
    }
    within_ += 16;
    return lines_[0] + within_ - 16;
  }

 private:
  HWY_INLINE void refill() {
    const int64_t later = piece_ + 2;  // perhaps of the next columns
    ahead_ = start_ + later / pieces_ * kColumns * step_ + later % pieces_ * width_;
    within_ = 0;
    filled_ = std::min(width_, length_ - piece_ * width_);
    const char* from = start_ + piece_++ * width_;
    for (char* const line : lines_) {
      for_each_vector(filled_ / 4, [&](int64_t i, int64_t count) TEMPER_SIMD_LAMBDA {
        store(load(from + 4 * i, count), reinterpret_cast<float*>(line) + i);
      });
      from += step_;
    }
  }

  const char* start_;
  int64_t step_, length_, pieces_, width_;
  int64_t piece_ = 0, within_ = 0, filled_ = 0, owed_ = 0;
  const char* ahead_ = nullptr;
  alignas(kCacheLine) char lines_[kColumns][kStride];
};

// kColumns columns from `col` on. Of fewer than kRows rows, the last is repeated.
template <DType kType, int64_t kRows>
HWY_NOINLINE void multiply_columns(const Product& p, int64_t col) {
  constexpr int kAtOnce = Columns<kType>::kValuesAtOnce;
  Columns<kType> b(p.b, col);
  const int64_t depth = p.a.cols, depth_step = depth_step_of(depth);
  const int64_t rows = p.out.rows;
  const float* a[kRows];
  TEMPER_UNROLL for (int64_t i = 0; i < kRows; ++i) a[i] = p.a.floats(std::min(i, rows - 1));
  Stage stage(b.start, b.step, depth / b.kValuesPerLoad * 16);
  for (int64_t begin = 0; begin < depth; begin += depth_step) {
    const int64_t end = std::min(depth, begin + depth_step);
    b.prepare(begin, end);
    Vec sums[kRows][kStripes];
    TEMPER_UNROLL for (int64_t i = 0; i < kRows; ++i) {
      TEMPER_UNROLL for (Vec& sum : sums[i]) sum = splat(0);
    }
    for (int64_t k = begin; k < end; k += b.kValuesPerLoad) {
      const char* const from = stage.next();
      Words words[kStripes][4];
      TEMPER_UNROLL for (int64_t j = 0; j < kStripes; ++j)
          load_words(from + j * kLanes * Stage::kStride, Stage::kStride, words[j]);
      TEMPER_UNROLL for (int word = 0; word < 4; ++word) {
        TEMPER_UNROLL for (int first = 0; first < kValuesPerWord<kType>; first += kAtOnce) {
          const int64_t at = k + word * kValuesPerWord<kType> + first;
          TEMPER_UNROLL for (int64_t j = 0; j < kStripes; ++j) {
            Vec weights[kAtOnce];
            b.values(words[j][word], first, j, k, weights);
            TEMPER_UNROLL for (int n = 0; n < kAtOnce; ++n) {
              TEMPER_UNROLL for (int64_t i = 0; i < kRows; ++i) sums[i][j] =
                  hn::MulAdd(splat(a[i][at + n]), weights[n], sums[i][j]);
            }
          }
        }
      }
    }
    TEMPER_UNROLL for (int64_t i = 0; i < kRows; ++i) {
      if (i == rows) break;
      TEMPER_UNROLL for (int64_t j = 0; j < kStripes; ++j) {
        float* const out = p.out.floats(i, col + j * kLanes);
        store(hn::MulAdd(sums[i][j], splat(p.scale), p.accumulate || begin > 0 ? load(out) : splat(0)), out);
      }
    }
  }
}

template <DType kType>
int64_t multiply(const Product& p) {
  if (p.a.cols % Columns<kType>::kValuesPerLoad != 0) return 0;
  const int64_t cols = p.out.cols / kColumns * kColumns;
  for (int64_t col = 0; col < cols; col += kColumns)
    p.out.rows == 1 ? multiply_columns<kType, 1>(p, col) : multiply_columns<kType, kFewRows>(p, col);
  return cols;
}

}  // namespace

int64_t target_multiply_few_rows(const Product& p) {
  switch (p.b.type) {
    case DType::kF32:
      return multiply<DType::kF32>(p);
    case DType::kInt8:
      return multiply<DType::kInt8>(p);
    case DType::kFp8:
      return p.b.whole.first % p.b.whole.cols % kFp8Block == 0 ? multiply<DType::kFp8>(p) : 0;
    case DType::kNF4:
    case DType::kNF4Single:  // whose columns must start with a block
      return p.b.col_step % kQuantizedBlock == 0 && p.b.whole.first % kQuantizedBlock == 0
                 ? multiply<DType::kNF4>(p)
                 : 0;
    default:
      return 0;
  }
}

}  // namespace temper::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace temper::cpu {

HWY_EXPORT(target_multiply_few_rows);

int64_t multiply_few_rows(const Product& product) {
  return HWY_DYNAMIC_DISPATCH(target_multiply_few_rows)(product);
}

}  // namespace temper::cpu
#endif
