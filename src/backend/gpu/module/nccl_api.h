#pragma once

#include <cstddef>

#include "system/shared_library.h"

// The part of NCCL that we use, which RCCL has under the same names. tests/verify/test_vendor_headers.py
// compares it with NVIDIA's header.
namespace temper::gpu::nccl {

constexpr int kSuccess = 0;  // ncclSuccess
constexpr int kSum = 0;      // ncclSum
constexpr int kFloat32 = 7;  // ncclFloat32

struct UniqueId {
  char bytes[128];
};

struct Api {
  SharedLibrary library;
  int (*version)(int*) = library["ncclGetVersion"];
  const char* (*error_string)(int) = library["ncclGetErrorString"];
  const char* (*last_error)(void*) = library["ncclGetLastError"];
  int (*unique_id)(UniqueId*) = library["ncclGetUniqueId"];
  int (*init_rank)(void**, int size, UniqueId, int rank) = library["ncclCommInitRank"];
  int (*async_error)(void*, int*) = library["ncclCommGetAsyncError"];
  int (*abort)(void*) = library["ncclCommAbort"];
  int (*all_reduce)(const void*, void*, size_t, int, int, void*, void* stream) = library["ncclAllReduce"];
};

}  // namespace temper::gpu::nccl
