#pragma once

// Decoding the quantised matrices of quant/quantized.h to bf16, with the host's bits. GGUF's types lie in the
// planes of gguf_planes.h.

// How a weight is stored. Both kinds of NF4 are one.
enum { kDense, kNf4, kInt8, kQ80, kQ40, kQ50, kQ4K, kQ5K, kQ6K };

// Where the parts of a quantised matrix are, in bytes. quant/quantized.h and gguf_planes.h give their
// meaning.
struct CodesParams {
  long row_length;  // codes from the start of one row to the next
  long high;
  long scale_codes;
  long scales;  // in NF4, of each group of blocks if `nested`
  long tables;
  int nested;
  float one;
};

#ifdef ON_GPU

enum { kValuesAt = 0, kScaleValuesAt = 16, kScaleOffsetAt = 272, kCodeBlock = 64, kBlocksPerGroup = 256 };

template <int kType>
struct Format {
  enum {
    kBits = kType == kDense ? 16 : (kType == kInt8 || kType == kQ80 ? 8 : 4),  // in the first plane
    kIsGguf = kType >= kQ80,
    kHasMinimum = kType == kQ4K || kType == kQ5K,
    // What code_of gives above the value.
    kBias = kIsGguf && kBits == 4
                ? kByteBias + (kType == kQ40 ? 8 : 0) + (kType == kQ50 ? 16 : 0) + (kType == kQ6K ? 32 : 0)
                : 0,
  };
};

// The 16 values lie in different banks, so a wave looks up any codes at once.
template <int kType>
struct CodeTables {
  float entry[kType == kNf4 ? kScaleOffsetAt + 4 : 4];
};

// The whole group calls it, and then waits at a barrier.
FUNCTION void copy_tables(Thread t, DEVICE const unsigned char* tables, GROUP float* to) {
  DEVICE const float* from = reinterpret_cast<DEVICE const float*>(tables);
  UNROLL for (int first = 0; first <= kScaleOffsetAt; first += THREADS) {
    if (first + t.index <= kScaleOffsetAt) to[first + t.index] = from[first + t.index];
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
  enum { kWords = Format<kType>::kBits / 4 * kVecs, kPairs = (kVecs + 1) / 2, kQuartets = (kVecs + 3) / 4 };
  unsigned word[kWords];
  unsigned high[kPairs];
  unsigned scale[4];   // whatever the type makes its scales of
  unsigned first;      // the first vector's place in the matrix
  unsigned tables_at;  // for a kernel with several tables: bytes to this matrix's, a multiple of 256
};

// A vector of eight codes, counted from the matrix's start, and its row.
struct CodePlace {
  unsigned vec, row;
};

FUNCTION CodePlace code_place(CodesParams p, int row, int col) {
  const CodePlace place = {unsigned((row * p.row_length + col) >> 3), unsigned(row)};
  return place;
}

template <typename Value>
FUNCTION unsigned read_plane(DEVICE const unsigned char* plane, unsigned index) {
  return reinterpret_cast<DEVICE const Value*>(plane)[index];
}

template <int kType, int kVecs>
FUNCTION void load_scales(CodesParams p, DEVICE const unsigned char* matrix, CodePlace at,
                          LOCAL Codes<kType, kVecs>& codes) {
  DEVICE const unsigned char* scales = matrix + p.scales;
  if (kType == kNf4) {
    const unsigned block = at.vec / (kCodeBlock / 8);
    codes.scale[0] = read_plane<unsigned>(scales, p.nested != 0 ? block / kBlocksPerGroup : block);
    codes.scale[1] = read_plane<unsigned char>(matrix + p.scale_codes, block);
  } else if (kType == kInt8) {
    codes.scale[0] = read_plane<unsigned>(scales, at.row);
  } else if (Format<kType>::kHasMinimum != 0) {
    const Chunk head = load_chunk(scales + long(at.vec / 32) * 16);
    UNROLL for (int i = 0; i < 4; ++i) codes.scale[i] = head.word[i];
  } else if (Format<kType>::kIsGguf != 0) {
    UNROLL for (int i = 0; i < Codes<kType, kVecs>::kQuartets; ++i) {
      codes.scale[i] =
          read_plane<unsigned short>(kType == kQ6K ? matrix + p.scale_codes : scales, at.vec / 4 + i);
    }
    if (kType == kQ6K) codes.scale[2] = read_plane<unsigned short>(scales, at.vec / 32);
  }
}

// at.vec is a multiple of kVecs, which divides 8.
template <int kType, int kVecs>
FUNCTION Codes<kType, kVecs> load_codes(CodesParams p, DEVICE const unsigned char* matrix, CodePlace at) {
  typedef Codes<kType, kVecs> C;
  DEVICE const unsigned* words =
      reinterpret_cast<DEVICE const unsigned*>(matrix + long(at.vec) * Format<kType>::kBits);
  C codes = {};
  Chunk chunk = {};
  UNROLL for (int i = 0; i < C::kWords; ++i) {
    if (C::kWords % 4 == 0 && i % 4 == 0) chunk = load_chunk(words + i);
    codes.word[i] = C::kWords % 4 == 0 ? chunk.word[i % 4] : words[i];
  }
  DEVICE const unsigned* high =
      reinterpret_cast<DEVICE const unsigned*>(matrix + p.high) + at.vec / (kType == kQ6K ? 2 : 4);
  UNROLL for (int i = 0; i < C::kPairs; ++i) {
    if (kType == kQ6K || ((kType == kQ50 || kType == kQ5K) && i < C::kQuartets)) codes.high[i] = high[i];
  }
  load_scales(p, matrix, at, codes);
  codes.first = at.vec;
  return codes;
}

// Which of the four vectors of 32 values this one is.
template <int kType, int kVecs>
FUNCTION unsigned place_in_quartet(LOCAL const Codes<kType, kVecs>& codes, int vec) {
  return (kVecs >= 4 ? unsigned(vec) : codes.first + vec) % 4;
}

// A value is its code times `factor`, less `minimum`.
struct Scale {
  float factor, minimum;
};

// Q4_K and Q5_K have a factor and a minimum of six bits for each eighth of a block.
FUNCTION Scale scale_with_minimum(unsigned halves, unsigned first, unsigned second, unsigned third,
                                  unsigned eighth) {
  const unsigned factors = eighth < 4 ? first : (third & 0x0f0f0f0fU) | ((first >> 2) & 0x30303030U);
  const unsigned minima = eighth < 4 ? second : ((third >> 4) & 0x0f0f0f0fU) | ((second >> 2) & 0x30303030U);
  const unsigned shift = eighth % 4 * 8;
  const Scale scale = {from_f16(halves) * float((factors >> shift) & 63U),
                       from_f16(halves >> 16) * float((minima >> shift) & 63U)};
  return scale;
}

// GGUF's products are all exact in f32. In NF4, each compiler may fuse a product into the sum that follows
// it. This leaves it a product by one to fuse, which it cannot know of and which is exact, so the first
// product is rounded as on the host.
template <int kType, int kVecs>
FUNCTION Scale scale_of(CodesParams p, GROUP const float* tables, LOCAL const Codes<kType, kVecs>& codes,
                        int vec) {
  LOCAL const unsigned* stored = codes.scale;
  if (Format<kType>::kHasMinimum != 0)
    return scale_with_minimum(stored[0], stored[1], stored[2], stored[3], (codes.first / 4 + vec / 4) % 8);
  Scale scale = {as_float(stored[0]), 0.0F};
  if (kType == kNf4) {
    tables += codes.tables_at / 4;
    const float product = tables[kScaleValuesAt + stored[1]] * scale.factor;
    const float sum = product * p.one + tables[kScaleOffsetAt];
    scale.factor = p.nested != 0 ? sum : scale.factor;
  } else if (kType == kQ6K) {
    const unsigned code = stored[vec / 4] >> (place_in_quartet(codes, vec) / 2 * 8);
    scale.factor = from_f16(stored[2]) * float(int(code << 24) >> 24);
  } else if (Format<kType>::kIsGguf != 0) {
    scale.factor = from_f16(stored[vec / 4]);
  }
  return scale;
}

// One for each 16 values.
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

// The codes of one half of a vector, of 4 to 6 bits, as four bytes.
template <int kType, int kVecs>
FUNCTION unsigned four_codes(LOCAL const Codes<kType, kVecs>& codes, int vec, int side) {
  const unsigned low = (codes.word[vec] >> (4 * side)) & 0x0f0f0f0fU;
  const unsigned quad = 2 * place_in_quartet(codes, vec) + side;
  if (kType == kQ50) return low | ((((codes.high[vec / 4] >> (4 * quad)) & 15U) * 0x02040810U) & 0x10101010U);
  if (kType == kQ5K) return low | (((codes.high[vec / 4] >> quad) & 0x01010101U) << 4);
  if (kType == kQ6K) return low | (((codes.high[vec / 2] >> (quad % 4 * 2)) & 0x03030303U) << 4);
  return low;
}

// Value i of a vector before its scale, plus the format's kBias.
template <int kType, int kVecs>
FUNCTION float code_of(GROUP const float* tables, LOCAL const Codes<kType, kVecs>& codes, int vec, int i) {
  LOCAL const unsigned* words = codes.word;
  if (kType == kDense)
    return i % 2 == 0 ? low_half(words[4 * vec + i / 2]) : high_half(words[4 * vec + i / 2]);
  if (kType == kNf4) {
    const unsigned offsets = (i % 2 == 0 ? words[vec] >> 2 : words[vec] << 2) & 0x3c3c3c3cU;  // in bytes
    GROUP const unsigned char* values = reinterpret_cast<GROUP const unsigned char*>(tables + kValuesAt);
    return *reinterpret_cast<GROUP const float*>(values + place_byte(offsets, i / 2, codes.tables_at, 0));
  }
  if (Format<kType>::kBits == 4) return biased_byte(four_codes(codes, vec, i / 4), i % 4);
  const unsigned low = words[2 * vec];
  const unsigned high = words[2 * vec + 1];
  return signed_byte(i < 4 ? low : high, i % 4);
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

// Slowly, `count` values at most from anywhere in a row, then zeros. GGUF's vectors are always whole.
// Registers cannot be indexed, so each value comes in at the top and moves down.
template <int kType>
FUNCTION Chunk decode_any_vec(CodesParams p, GROUP const float* tables, DEVICE const unsigned char* matrix,
                              int row, int col, int count) {
  Chunk chunk = {};
  if (count <= 0) return chunk;
  if (Format<kType>::kIsGguf != 0 && count >= 8) {
    const Codes<kType, 1> codes = load_codes<kType, 1>(p, matrix, code_place(p, row, col));
    const Scales<1> scales = scales_of(p, tables, codes);
    return decode_vec(tables, codes, 0, scales);
  }
  NO_UNROLL for (int i = 0; i < 8 && Format<kType>::kIsGguf == 0; ++i) {
    const unsigned value = i < count ? pack_bf16(value_at<kType>(p, tables, matrix, row, col + i), 0.0F) : 0U;
    UNROLL for (int w = 0; w < 3; ++w) chunk.word[w] = (chunk.word[w] >> 16) | (chunk.word[w + 1] << 16);
    chunk.word[3] = (chunk.word[3] >> 16) | (value << 16);
  }
  return chunk;
}

#endif
