#include "backend/gpu/hip/system.h"

#include <unistd.h>

#include "backend/gpu/driver.h"
#include "base/error.h"
#include "system/shared_library.h"
#include "system/system_files.h"

namespace temper::gpu::hip {
namespace {

bool may_use(const Path& device) { return access(device.c_str(), R_OK | W_OK) == 0; }

std::string no_access(const Path& device) {
  return fmt::format("no access to {}: run `sudo usermod -aG render,video $USER` and log in again", device);
}

Path folder_of(std::string_view pci_address, const Path& root) {
  return root / "sys/bus/pci/devices" / pci_address;
}

}  // namespace

bool has_amd_gpu(const Path& root) {
  return !matching_paths(root / "sys/bus/pci/drivers/amdgpu/*:*").empty() ||
         !matching_paths(root / "dev/kfd").empty();
}

std::string why_no_device(const Path& root) {
  if (is_wsl()) {
    return "ROCm sees no GPU through WSL's /dev/dxg: if this machine has an AMD GPU, install its driver in "
           "Windows and librocdxg here, and leave HSA_ENABLE_DXG_DETECTION unset or 1";
  }
  const Path kfd = root / "dev/kfd";
  if (matching_paths(kfd).empty()) {
    return fmt::format(
        "there is no {}: if this machine has an AMD GPU, load the amdgpu kernel driver; a container needs "
        "`--device /dev/kfd --device /dev/dri`",
        kfd);
  }
  if (!may_use(kfd)) return no_access(kfd);

  const std::vector<std::string> nodes = matching_paths(root / "dev/dri/renderD*");
  if (nodes.empty()) return "there is no /dev/dri/renderD*: a container needs `--device /dev/dri`";
  for (const std::string& node : nodes) {
    if (!may_use(node)) return no_access(node);
  }
  for (const char* name :
       {"ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "HSA_OVERRIDE_GFX_VERSION"}) {
    // An empty list hides every device.
    if (const char* value = std::getenv(name))
      return fmt::format("ROCm sees no GPU with {}={}: try without it", name, value);
  }
  return "ROCm sees no GPU: check `rocminfo`; a recent chip needs a recent ROCm";
}

int64_t dedicated_bytes(std::string_view pci_address, const Path& root) {
  return number_after(folder_of(pci_address, root) / "mem_info_vram_total").value_or(0);
}

Reading read_sensors(std::string_view pci_address, bool on_host, const Path& root) {
  const Path device = folder_of(pci_address, root);
  const std::string pool = on_host ? "mem_info_gtt" : "mem_info_vram";
  Reading reading{number_after(device / (pool + "_used")), number_after(device / (pool + "_total")),
                  quantity_in(device / "gpu_busy_percent")};
  for (const Path& monitor : entries_of(device / "hwmon")) {
    const auto either = [&](const char* first, const char* second, double per_unit) {
      const auto value = quantity_in(monitor / first, per_unit);
      return value ? value : quantity_in(monitor / second, per_unit);
    };
    // Some chips, such as the MI300, have only the junction's temperature and the instant's power.
    reading.temperature_celsius = either("temp1_input", "temp2_input", 1e3);
    reading.power_watts = either("power1_average", "power1_input", 1e6);
  }
  return reading;
}

}  // namespace temper::gpu::hip
