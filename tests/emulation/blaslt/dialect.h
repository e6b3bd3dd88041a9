#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

// What the stand-in for cuBLASLt or hipBLASLt tells blaslt.cpp, which is built into both.
namespace temper::emulator {

struct BlasLtDialect {
  // The attributes that only cuBLASLt has. The second of each pair, and the other alignments, come next.
  struct Extras {
    int e4m3, fast_sums, scale_mode_a, scales_of_a, scale_for_each_row;
    int reduction_schemes, alignment_a;
  };

  std::string_view name;
  int invalid_value;
  int f32, bf16, compute_in_f32;
  int as_stored, transposed;
  int transpose_a, transpose_b;
  int max_workspace;
  uint32_t alignment;  // of matrices, unless a preference says otherwise
  // Whether a kernel serves products with fewer columns than it was suggested for, and others are refused.
  // Otherwise it serves only its own, and would run on any.
  bool checks_kernels;
  // An algorithm's first 8 bytes are the kernel's index.
  void (*suggest)(void* suggestion, uint64_t kernel, size_t workspace_bytes);
  std::optional<Extras> extras;
};

const BlasLtDialect& dialect();

}  // namespace temper::emulator
