#pragma once

#include <memory>

#include "backend/backend.h"

namespace temper {

DeviceInfo describe_cpu();

// `threads` of 0 means one for each core that this process may use.
std::unique_ptr<Backend> open_cpu(int threads = 0);

}  // namespace temper
