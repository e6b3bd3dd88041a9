#pragma once

#include <unistd.h>

namespace temper::gpu {

// Whether this is Linux within Windows, where every vendor's GPU is reached through one device.
inline bool is_wsl() { return access("/dev/dxg", F_OK) == 0; }

}  // namespace temper::gpu
