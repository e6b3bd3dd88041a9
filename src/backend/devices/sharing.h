#pragma once

#include "backend/devices/devices.h"

// Several processes on one machine's devices.
namespace temper {

// What `device` means for the process at `place` among a machine's. They take the GPUs in turn, the best
// first, but only those of its vendor, and no integrated one beside discrete ones. A GPU that is named stays
// as it is.
std::string device_for_process(const std::vector<BackendSurvey>& backends, const std::string& device,
                               int place);

// An identity that is equal for any two processes of a machine that have the same device, whatever their ids.
std::string identity_of_device(const std::string& id);

}  // namespace temper
