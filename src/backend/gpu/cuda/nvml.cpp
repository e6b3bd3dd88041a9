#include "backend/gpu/cuda/cuda.h"
#include "backend/gpu/cuda/nvml_api.h"
#include "base/error.h"

namespace temper::gpu::cuda {

// By UUID, since NVML numbers devices in another order than CUDA does, and ignores CUDA_VISIBLE_DEVICES.
Sensor open_sensor(int index) {
  const std::string uuid = identity(index);
  const auto library = SharedLibrary::open("libnvidia-ml.so.1");
  if (!library) fail("no NVML (libnvidia-ml.so.1)");
  const nvml::Api api{*library};
  if (api.init() != 0) fail("NVML cannot start");
  const std::shared_ptr<void> started(nullptr, [shut_down = api.shut_down](void*) { shut_down(); });
  void* device = nullptr;
  if (api.device_by_uuid(("GPU-" + uuid).c_str(), &device) != 0 &&
      api.device_by_uuid(("MIG-" + uuid).c_str(), &device) != 0)
    fail("NVML has no device {}", uuid);

  return [api, started, device] {
    Reading reading;
    if (nvml::Memory memory; api.memory(device, &memory) == 0) {
      reading.memory_used_bytes = static_cast<int64_t>(memory.used);
      reading.memory_total_bytes = static_cast<int64_t>(memory.total - memory.reserved);  // as CUDA counts
    }
    if (nvml::Utilization rates; api.utilization(device, &rates) == 0) reading.load_percent = rates.gpu;
    unsigned value = 0;
    if (api.temperature(device, nvml::kDieSensor, &value) == 0) reading.temperature_celsius = value;
    if (api.milliwatts(device, &value) == 0) reading.power_watts = value / 1e3;
    return reading;
  };
}

}  // namespace temper::gpu::cuda
