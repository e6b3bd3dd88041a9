#pragma once

#include "base/files.h"

namespace temper::gpu {

// Whether this is Linux within Windows, where every vendor's GPU is reached through one device.
inline bool is_wsl() { return path_exists("/dev/dxg"); }

}  // namespace temper::gpu
