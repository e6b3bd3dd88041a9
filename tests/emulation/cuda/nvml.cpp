// Stands in for libnvidia-ml.so.1. With $TEMPER_EMULATED_MIG, CUDA's device is a MIG instance, which has only
// its memory to report.

#include <cstdint>
#include <cstdlib>
#include <string>

namespace {

enum Status {
  kSuccess = 0,
  kUninitialized = 1,
  kInvalidArgument = 2,
  kNotSupported = 3,
  kNotFound = 6,
  kWrongVersion = 25
};

struct MemoryV2 {
  unsigned version;
  unsigned long long total, reserved, free, used;
};

int starts = 0;
int the_device = 0;

bool is_mig() { return std::getenv("TEMPER_EMULATED_MIG") != nullptr; }

Status check(const void* device) {
  if (starts == 0) return kUninitialized;
  return device == &the_device ? kSuccess : kInvalidArgument;
}

Status give_of_whole_gpu(const void* device, unsigned* to, unsigned value) {
  if (is_mig()) return kNotSupported;
  *to = value;
  return check(device);
}

}  // namespace

extern "C" {

int nvmlInit_v2() {
  ++starts;
  return kSuccess;
}

int nvmlShutdown() { return starts-- > 0 ? kSuccess : kUninitialized; }

int nvmlDeviceGetHandleByUUID(const char* uuid, void** device) {
  if (uuid != std::string(is_mig() ? "MIG" : "GPU") + "-00112233-4455-6677-8899-aabbccddeeff")
    return kNotFound;
  *device = &the_device;
  return check(*device);
}

int nvmlDeviceGetMemoryInfo_v2(void* device, MemoryV2* memory) {
  if (memory->version != (sizeof(MemoryV2) | 2U << 24U)) return kWrongVersion;
  constexpr uint64_t kGiB = 1U << 30U;
  *memory = {memory->version, 81 * kGiB, kGiB, 75 * kGiB, 5 * kGiB};
  return check(device);
}

int nvmlDeviceGetUtilizationRates(void* device, unsigned* rates) {
  rates[1] = 12;  // the memory's
  return give_of_whole_gpu(device, rates, 87);
}

int nvmlDeviceGetTemperature(void* device, int sensor, unsigned* degrees) {
  return sensor == 0 ? give_of_whole_gpu(device, degrees, 61) : kInvalidArgument;
}

int nvmlDeviceGetPowerUsage(void* device, unsigned* milliwatts) {
  return give_of_whole_gpu(device, milliwatts, 312500);
}
}
