#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "backend/gpu/library.h"
#include "backend/gpu/module/blaslt_api.h"
#include "backend/gpu/module/module_driver.h"

// Matrix products on cuBLASLt or hipBLASLt, which has the same calls and other constants.
namespace temper::gpu::blaslt {

// For FP8 with a scale for each row.
struct Fp8Constants {
  int e4m3;
  int fast_sums, scale_mode_a, scale_mode_b, scales_of_a, scales_of_b;  // attributes of a product
  int scale_for_each_row;
};

// All that sets one vendor's library apart.
struct Dialect {
  std::string name;  // with its version
  std::function<std::string(int status)> status_text;
  int f32, bf16, compute_in_f32;
  int as_stored, transposed;
  int transpose_a, transpose_b;                  // attributes of a product
  int max_workspace;                             // an attribute of a preference
  std::vector<std::pair<int, int>> preferences;  // its other attributes, with their values
  std::optional<Fp8Constants> fp8;
  // Whether it refuses to run a kernel on a product that the kernel does not suit.
  bool checks_kernels = false;
};

using Owned = std::unique_ptr<void, int (*)(void*)>;

// Without a `handle`, it makes one when it first needs it.
std::shared_ptr<Library> open(const Api& api, Dialect dialect, ModuleDriver& driver,
                              Owned handle = {nullptr, nullptr});

// Whether it is a Matmul that these libraries take.
bool suits(const ops::Op& op);

}  // namespace temper::gpu::blaslt
