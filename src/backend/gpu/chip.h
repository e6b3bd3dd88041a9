#pragma once

#include <cstdint>
#include <string>

namespace temper::gpu {

// Chips that want the same block shapes.
enum class Family { kNvidia, kApple, kCdna, kRdna };

// What kernels need to know about a GPU.
struct Chip {
  std::string target;  // as the vendor's compiler names it: "sm_90", "gfx942", "apple"
  Family family = Family::kNvidia;
  int wave = 32;
  int64_t group_memory = 0;  // the most that one group may use, in bytes
  int compute_units = 1;
  bool matrix_unit = false;  // whether the prelude's own tiles work here
};

}  // namespace temper::gpu
