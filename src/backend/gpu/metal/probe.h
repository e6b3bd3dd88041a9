#pragma once

#include <optional>
#include <string>

#include "backend/gpu/driver.h"

namespace temper::gpu::metal {

// Runs probe_text(). Returns nullopt if the prelude's tiles work on this GPU, or else one line on why not.
std::optional<std::string> probe_tiles(Driver& driver);

}  // namespace temper::gpu::metal
