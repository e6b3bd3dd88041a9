#pragma once

#include <cstdint>

#include "system/shared_library.h"

// The part of NVML that we use. tests/verify/test_vendor_headers.py compares it with NVIDIA's header.
namespace temper::gpu::cuda::nvml {

constexpr int kMemoryVersion = 33554472;  // nvmlMemory_v2
constexpr int kDieSensor = 0;             // NVML_TEMPERATURE_GPU

// Unlike the first version, it counts what the driver reserves apart from what is used.
struct Memory {
  unsigned version = kMemoryVersion;
  uint64_t total = 0, reserved = 0, free = 0, used = 0;
};

struct Utilization {
  unsigned gpu = 0, memory = 0;
};

struct Api {
  SharedLibrary library;
  int (*init)() = library["nvmlInit_v2"];
  int (*shut_down)() = library["nvmlShutdown"];
  int (*device_by_uuid)(const char*, void**) = library["nvmlDeviceGetHandleByUUID"];
  int (*memory)(void*, Memory*) = library["nvmlDeviceGetMemoryInfo_v2"];
  int (*utilization)(void*, Utilization*) = library["nvmlDeviceGetUtilizationRates"];
  int (*temperature)(void*, int, unsigned*) = library["nvmlDeviceGetTemperature"];
  int (*milliwatts)(void*, unsigned*) = library["nvmlDeviceGetPowerUsage"];
};

}  // namespace temper::gpu::cuda::nvml
