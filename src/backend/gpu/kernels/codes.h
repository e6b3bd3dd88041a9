#pragma once

// Decoding the quantised matrices of base/quantized.h to bf16, with the host's bits. WEIGHT_BITS is 4 or 8,
// or 16 in a kernel that decodes nothing.

enum { kValuesAt = 0, kScaleValuesAt = 16, kScaleOffsetAt = 272, kCodeBlock = 64, kBlocksPerGroup = 256 };

// The 16 values lie in different banks, so a wave looks up any codes at once.
struct CodeTables {
  float entry[WEIGHT_BITS == 4 ? kScaleOffsetAt + 4 : 4];
};

// The whole group calls it.
FUNCTION void load_tables(Thread t, CodesParams p, DEVICE const unsigned char* matrix,
                          GROUP CodeTables& tables) {
  if (WEIGHT_BITS != 4) return;
  DEVICE const float* from = reinterpret_cast<DEVICE const float*>(matrix + p.tables);
  UNROLL for (int first = 0; first <= kScaleOffsetAt; first += THREADS) {
    if (first + t.index <= kScaleOffsetAt) tables.entry[first + t.index] = from[first + t.index];
  }
  barrier();
}

// Adjacent runs of eight values, as they are stored. No load waits for another.
template <int kRuns>
struct Codes {
  enum { kWords = WEIGHT_BITS == 4 ? kRuns : 2 * kRuns };
  unsigned word[kWords];
  float scale;
  unsigned scale_code;
};

// A run of eight codes, counted from the matrix's start, and its row.
struct CodePlace {
  unsigned run, row;
};

FUNCTION CodePlace code_place(CodesParams p, int row, int col) {
  const CodePlace place = {unsigned((row * p.row_length + col) >> 3), unsigned(row)};
  return place;
}

// at.run is a multiple of kRuns, and kRuns runs divide a block.
template <int kRuns>
FUNCTION Codes<kRuns> load_codes(CodesParams p, DEVICE const unsigned char* matrix, CodePlace at) {
  enum { kWords = Codes<kRuns>::kWords };
  DEVICE const unsigned* words =
      reinterpret_cast<DEVICE const unsigned*>(matrix + long(at.run) * WEIGHT_BITS);
  Codes<kRuns> codes;
  Chunk chunk = {};
  UNROLL for (int i = 0; i < kWords; ++i) {
    if (kWords % 4 == 0 && i % 4 == 0) chunk = load_chunk(words + i);
    codes.word[i] = kWords % 4 == 0 ? chunk.word[i % 4] : words[i];
  }
  const unsigned block = WEIGHT_BITS == 4 ? at.run / (kCodeBlock / 8) : at.row;
  DEVICE const float* scales = reinterpret_cast<DEVICE const float*>(matrix + p.scales);
  codes.scale = scales[p.nested != 0 ? block / kBlocksPerGroup : block];
  codes.scale_code = WEIGHT_BITS == 4 ? matrix[p.scale_codes + block] : 0U;
  return codes;
}

// Each compiler may fuse a product into the sum that follows it. This leaves it a product by one to fuse,
// which it cannot know of and which is exact, so the first product is rounded as on the host.
template <int kRuns>
FUNCTION float scale_of(CodesParams p, GROUP const CodeTables& tables, LOCAL const Codes<kRuns>& codes) {
  if (WEIGHT_BITS != 4) return codes.scale;
  GROUP const float* entry = tables.entry;
  const float product = entry[kScaleValuesAt + codes.scale_code] * codes.scale;
  const float sum = product * p.one + entry[kScaleOffsetAt];
  return p.nested != 0 ? sum : codes.scale;
}

// Value i of a run, before its scale.
template <int kRuns>
FUNCTION float value_of(GROUP const CodeTables& tables, LOCAL const Codes<kRuns>& codes, int run, int i) {
  if (WEIGHT_BITS == 4) return tables.entry[kValuesAt + ((codes.word[run] >> (4 * (i ^ 1))) & 15U)];
  LOCAL const unsigned* words = codes.word;
  const unsigned low = words[2 * run];
  const unsigned high = words[2 * run + 1];
  // As the last bits of 2^23 + 128 + code, which is faster than a conversion.
  const unsigned biased = (i < 4 ? low : high) ^ 0x80808080U;
  return as_float(0x4b000000U | ((biased >> (i % 4 * 8)) & 0xffU)) - 8388736.0F;
}

template <int kRuns>
FUNCTION Chunk decode_run(GROUP const CodeTables& tables, LOCAL const Codes<kRuns>& codes, int run,
                          float scale) {
  Chunk chunk;
  UNROLL for (int i = 0; i < 4; ++i) {
    chunk.word[i] = pack_bf16(value_of(tables, codes, run, 2 * i) * scale,
                              value_of(tables, codes, run, 2 * i + 1) * scale);
  }
  return chunk;
}

// Slowly, `count` values at most from anywhere in a row, then zeros. Registers cannot be indexed, so each
// value comes in at the top and moves down.
FUNCTION Chunk decode_any_run(CodesParams p, GROUP const CodeTables& tables,
                              DEVICE const unsigned char* matrix, int row, int col, int count) {
  Chunk chunk = {};
  if (count <= 0) return chunk;
  NO_UNROLL for (int i = 0; i < 8; ++i) {
    unsigned value = 0;
    if (i < count) {
      const int within = int((row * p.row_length + col + i) & 7);
      const Codes<1> codes = load_codes<1>(p, matrix, code_place(p, row, col + i));
      value = pack_bf16(value_of(tables, codes, 0, within) * scale_of(p, tables, codes), 0.0F);
    }
    UNROLL for (int w = 0; w < 3; ++w) chunk.word[w] = (chunk.word[w] >> 16) | (chunk.word[w + 1] << 16);
    chunk.word[3] = (chunk.word[3] >> 16) | (value << 16);
  }
  return chunk;
}
