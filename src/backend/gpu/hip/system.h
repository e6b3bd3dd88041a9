#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "backend/reading.h"
#include "base/files.h"

// What Linux says about AMD GPUs, whether or not ROCm is installed. Tests give a `root` of their own.
namespace temper::gpu::hip {

bool has_amd_gpu(const Path& root = "/");

// Why ROCm might list no GPU, with the remedy.
std::string why_no_device(const Path& root = "/");

// The memory that the firmware has set aside for the GPU at "0000:03:00.0", or 0 if that is not known.
int64_t dedicated_bytes(std::string_view pci_address, const Path& root = "/");

// The memory is that which was set aside, or with `on_host` what the GPU may take of the host's.
Reading read_sensors(std::string_view pci_address, bool on_host, const Path& root = "/");

}  // namespace temper::gpu::hip
