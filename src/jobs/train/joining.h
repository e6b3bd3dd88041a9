#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/communicator.h"
#include "ranks/ranks.h"

namespace temper {

// Joins several ranks' GPUs through NCCL or RCCL, tries a sum, and says how gradients will be summed. Every
// rank calls it, and either all get a communicator or none does.
//
// TEMPER_NCCL may be the library's path, "off", or "always", with which ranks may share a GPU and going
// without is an Error.
std::unique_ptr<Communicator> join_devices(Ranks& ranks, Backend& backend, bool shares_device);

}  // namespace temper
