// Reads NF4 matrices, for files that are compiled with -ffp-contract=off. The guard toggles as in simd.h.
#if defined(TEMPER_CPU_NF4_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TEMPER_CPU_NF4_H
#undef TEMPER_CPU_NF4_H
#else
#define TEMPER_CPU_NF4_H
#endif

#include "backend/cpu/matrix.h"
#include "backend/cpu/simd.h"
#include "quant/codec.h"

HWY_BEFORE_NAMESPACE();
namespace temper::cpu::HWY_NAMESPACE {

constexpr int64_t kTableVectors = 16 / kLanes;  // that hold the 16 values of a 4-bit code

HWY_INLINE void load_nf4_table(const Matrix& matrix, const QuantizedLayout& layout, float scale, Vec* table) {
  TEMPER_UNROLL for (int64_t i = 0; i < kTableVectors; ++i) {
    table[i] =
        hn::Mul(load(matrix.data + layout.tables + (kValuesAt + i * kLanes) * sizeof(float)), splat(scale));
  }
}

// The entries of `table` that the low four bits of each word select.
template <int64_t kVectors = kTableVectors>
HWY_INLINE Vec look_up(const Vec* table, Words codes) {
  if constexpr (kVectors == 1) {
    return hn::TableLookupLanes(*table,
                                hn::IndicesFromVec(kTag, hn::And(codes, hn::Set(kWordTag, kLanes - 1))));
  } else {
    const auto is_upper = hn::RebindMask(kTag, hn::TestBit(codes, hn::Set(kWordTag, kVectors / 2 * kLanes)));
    return hn::IfThenElse(is_upper, look_up<kVectors / 2>(table + kVectors / 2, codes),
                          look_up<kVectors / 2>(table, codes));
  }
}

}  // namespace temper::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
