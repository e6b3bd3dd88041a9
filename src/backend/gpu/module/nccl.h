#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/communicator.h"
#include "backend/gpu/driver.h"

namespace temper::gpu {

// A vendor's build of NCCL.
struct NcclCopies {
  std::string name;                // "RCCL"
  std::vector<std::string> files;  // to try in turn
  std::string remedy;              // if none will do
};

// For a CUDA or HIP driver, from `file` if there is one. An unusable library is an Error that says why.
std::unique_ptr<Communicator> open_nccl(Driver& driver, const NcclCopies& copies,
                                        const std::optional<std::string>& file);

}  // namespace temper::gpu
