#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/files.h"

// Kernels' texts as files, for a vendor's compiler to be tried on.
namespace temper {

struct KernelFolder {
  Path path;
  int64_t kernels = 0;
};

// Writes kernels_of_table for the GPU that `device` selects, a file for each text, with a folder below `to`
// for each kind of tile. A text that an earlier folder has is left out. Apple's texts are the same on every
// Mac, so "metal" needs no device. Their first line has the language's version: "// -std=metal3.1".
std::vector<KernelFolder> write_kernels(const std::string& device, const Path& to);

}  // namespace temper
