#pragma once

// Loads quantised matrices of any Format, and decodes them to bf16 with the host's bits.

#include "backend/gpu/kernels/formats.h"
#include "backend/gpu/kernels/iq_formats.h"

#ifdef ON_GPU

// NF4's tables in group memory. Its 16 values lie in different banks, so a wave looks up any codes at once.
template <int kType>
struct CodeTables {
  float entry[kType == kNf4 ? kScaleOffsetAt + 4 : 4];
};

// The whole group calls this, and then waits at a barrier.
FUNCTION void copy_tables(Thread t, DEVICE const unsigned char* tables, GROUP float* to) {
  DEVICE const float* from = reinterpret_cast<DEVICE const float*>(tables);
  enum { kCount = HOLDS_SCALE_TABLE != 0 ? kScaleOffsetAt + 1 : int(kScaleValuesAt) };
  UNROLL for (int first = 0; first < kCount; first += THREADS) {
    if (first + t.index < kCount) to[first + t.index] = from[first + t.index];
  }
}

template <int kType>
FUNCTION void load_tables(Thread t, CodesParams p, DEVICE const unsigned char* matrix,
                          GROUP CodeTables<kType>& tables) {
  if (kType != kNf4) return;
  copy_tables(t, matrix + p.tables, tables.entry);
  barrier();
}

// Adjacent vectors of eight values, as they are stored. No load waits for another.
template <int kType, int kVecs>
struct Codes {
  enum { kCount = kVecs, kQuartets = (kVecs + 3) / 4, kBits = Format<kType>::kBits };
  enum { kWords = kBits < 4 ? kBits * kQuartets : kBits / 4 * kVecs };
  unsigned word[kWords];
  unsigned high[(kVecs + 1) / 2];
  unsigned scale[4];   // whatever the type makes its scales of
  unsigned first;      // the first vector's place in the matrix
  unsigned tables_at;  // for a kernel with several tables: bytes to this matrix's, a multiple of 256
};

FUNCTION CodePlace code_place(CodesParams p, int row, int col) {
  return {unsigned((row * p.row_length + col) >> 3), unsigned(row)};
}

// at.vec is a multiple of kVecs, which divides 8.
template <int kType, int kVecs>
FUNCTION Codes<kType, kVecs> load_codes(CodesParams p, DEVICE const unsigned char* matrix, CodePlace at) {
  typedef Codes<kType, kVecs> C;
  const unsigned first = C::kBits < 4 ? at.vec & ~3U : at.vec;
  DEVICE const unsigned* words = reinterpret_cast<DEVICE const unsigned*>(matrix + long(first) * C::kBits);
  C codes = {};
  Chunk chunk = {};
  UNROLL for (int i = 0; i < C::kWords; ++i) {
    if (C::kWords % 4 == 0 && i % 4 == 0) chunk = load_chunk(words + i);
    codes.word[i] = C::kWords % 4 == 0 ? chunk.word[i % 4] : words[i];
  }
  enum { kHighBits = Format<kType>::kHighBits };
  DEVICE const unsigned* high =
      reinterpret_cast<DEVICE const unsigned*>(matrix + p.high) + at.vec / (kHighBits == 2 ? 2 : 4);
  UNROLL for (int i = 0; i < (kVecs * kHighBits + 3) / 4; ++i) codes.high[i] = high[i];
  load_scales(typename Format<kType>::Scaling(), p, matrix, at, codes);
  codes.first = at.vec;
  return codes;
}

template <int kType, int kVecs>
FUNCTION Scale scale_of(CodesParams p, GROUP const float* tables, LOCAL const Codes<kType, kVecs>& codes,
                        int vec) {
  return read_scale(typename Format<kType>::Scaling(), p, tables, codes, vec);
}

// A Scale for each 16 values.
template <int kVecs>
struct Scales {
  Scale of_pair[(kVecs + 1) / 2];
};

template <int kType, int kVecs>
FUNCTION Scales<kVecs> scales_of(CodesParams p, GROUP const float* tables,
                                 LOCAL const Codes<kType, kVecs>& codes) {
  Scales<kVecs> scales;
  UNROLL for (int vec = 0; vec < kVecs; vec += 2) scales.of_pair[vec / 2] = scale_of(p, tables, codes, vec);
  return scales;
}

// Value i of a vector before its scale, plus the format's kBias.
template <int kType, int kVecs>
FUNCTION float code_of(GROUP const float* tables, LOCAL const Codes<kType, kVecs>& codes, int vec, int i) {
  return read_code(typename Format<kType>::Coding(), tables, codes, vec, i);
}

template <int kType, int kVecs>
FUNCTION float value_of(GROUP const float* tables, LOCAL const Codes<kType, kVecs>& codes, int vec, int i,
                        Scale scale) {
  const float code = code_of(tables, codes, vec, i);
  const float product =
      (Format<kType>::kBias != 0 ? code - float(Format<kType>::kBias) : code) * scale.factor;
  return Format<kType>::kHasMinimum != 0 ? product - scale.minimum : product;
}

template <int kType, int kVecs>
FUNCTION Chunk decode_vec(GROUP const float* tables, LOCAL const Codes<kType, kVecs>& codes, int vec,
                          LOCAL const Scales<kVecs>& scales) {
  const Scale scale = scales.of_pair[vec / 2];
  Chunk chunk;
  UNROLL for (int i = 0; i < 4; ++i) {
    chunk.word[i] =
        pack_bf16(value_of(tables, codes, vec, 2 * i, scale), value_of(tables, codes, vec, 2 * i + 1, scale));
  }
  return chunk;
}

template <int kType>
FUNCTION float value_at(CodesParams p, GROUP const float* tables, DEVICE const unsigned char* matrix, int row,
                        int col) {
  const long index = row * p.row_length + col;
  if (kType == kDense) return load_one(reinterpret_cast<DEVICE const bf16*>(matrix) + index);
  const Codes<kType, 1> codes = load_codes<kType, 1>(p, matrix, code_place(p, row, col));
  return value_of(tables, codes, 0, int(index & 7), scale_of(p, tables, codes, 0));
}

// The slow path: at most `count` values from anywhere in a row, then zeros. GGUF's vectors are always whole.
// Registers cannot be indexed, so each value comes in at the top and moves down.
template <int kType>
FUNCTION Chunk decode_any_vec(CodesParams p, GROUP const float* tables, DEVICE const unsigned char* matrix,
                              int row, int col, int count) {
  Chunk chunk = {};
  if (count <= 0) return chunk;
  if (is_gguf(kType) && count >= 8) {
    const Codes<kType, 1> codes = load_codes<kType, 1>(p, matrix, code_place(p, row, col));
    const Scales<1> scales = scales_of(p, tables, codes);
    return decode_vec(tables, codes, 0, scales);
  }
  NO_UNROLL for (int i = 0; i < 8 && !is_gguf(kType); ++i) {
    const unsigned value = i < count ? pack_bf16(value_at<kType>(p, tables, matrix, row, col + i), 0.0F) : 0U;
    UNROLL for (int w = 0; w < 3; ++w) chunk.word[w] = (chunk.word[w] >> 16) | (chunk.word[w + 1] << 16);
    chunk.word[3] = (chunk.word[3] >> 16) | (value << 16);
  }
  return chunk;
}

#endif
