#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "system/shared_library.h"

// The calls that cuBLASLt and hipBLASLt share. tests/verify/test_vendor_headers.py compares them with both
// vendors' headers.
namespace temper::gpu::blaslt {

// As cuBLASLt has them. hipBLASLt's are shorter, and its suggestion too starts with the algorithm.
using Algorithm = std::array<uint64_t, 8>;

struct Suggestion {
  Algorithm algorithm;
  size_t workspace_bytes;
  int status;
  float waves;
  std::array<int, 4> reserved;
};

struct Api {
  SharedLibrary::Symbol find(const char* name) const { return library[(prefix + name).c_str()]; }

  SharedLibrary library;
  std::string prefix;  // "cublasLt"
  int (*create)(void**) = find("Create");
  int (*destroy)(void*) = find("Destroy");
  int (*create_layout)(void**, int, uint64_t, uint64_t, int64_t) = find("MatrixLayoutCreate");
  int (*destroy_layout)(void*) = find("MatrixLayoutDestroy");
  int (*create_product)(void**, int, int) = find("MatmulDescCreate");
  int (*set_product)(void*, int, const void*, size_t) = find("MatmulDescSetAttribute");
  int (*destroy_product)(void*) = find("MatmulDescDestroy");
  int (*create_preference)(void**) = find("MatmulPreferenceCreate");
  int (*set_preference)(void*, int, const void*, size_t) = find("MatmulPreferenceSetAttribute");
  int (*destroy_preference)(void*) = find("MatmulPreferenceDestroy");
  int (*suggest)(void*, void*, void*, void*, void*, void*, void*, int, Suggestion*,
                 int*) = find("MatmulAlgoGetHeuristic");
  int (*multiply)(void*, void*, const void*, const void*, void*, const void*, void*, const void*, const void*,
                  void*, void*, void*, const Algorithm*, void*, size_t, void*) = find("Matmul");
};

}  // namespace temper::gpu::blaslt
