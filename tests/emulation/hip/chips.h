#pragma once

#include <array>
#include <string_view>

namespace temper::emulator {

struct AmdChip {
  std::string_view target;
  std::string_view features;  // as the runtime appends them to the target
  int major;
  unsigned wave;
  bool integrated = false;
};

// The last is a chip that Temper has never heard of.
constexpr std::array<AmdChip, 10> kAmdChips{{{"gfx908", ":sramecc+:xnack-", 9, 64},
                                             {"gfx90a", ":sramecc+:xnack-", 9, 64},
                                             {"gfx942", ":sramecc+:xnack-", 9, 64},
                                             {"gfx950", ":sramecc+:xnack-", 9, 64},
                                             {"gfx1030", "", 10, 32},
                                             {"gfx1036", "", 10, 32, true},
                                             {"gfx1100", "", 11, 32},
                                             {"gfx1151", "", 11, 32, true},
                                             {"gfx1201", "", 12, 32},
                                             {"gfx9999", ":xnack+", 99, 64}}};

constexpr unsigned kAmdGroupBytes = 64 * 1024;

inline const AmdChip* find_amd_chip(std::string_view target) {
  for (const AmdChip& chip : kAmdChips) {
    if (chip.target == target) return &chip;
  }
  return nullptr;
}

}  // namespace temper::emulator
