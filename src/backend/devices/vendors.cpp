#include "backend/devices/vendors.h"

#include <array>

#include "backend/gpu/cuda/cuda.h"
#include "backend/gpu/cuda/libraries.h"
#include "backend/gpu/hip/hip.h"
#include "backend/gpu/metal/metal.h"

namespace temper {

std::span<const Vendor> vendors() {
  using namespace gpu;
  static constexpr std::array kVendors{
      Vendor{"cuda", cuda::survey, cuda::open, cuda::open_sensor, cuda::identity, cuda::open_libraries},
      Vendor{"rocm", hip::survey, hip::open, [](int index) { return hip::open_sensor(index); },
             hip::identity},
      Vendor{"metal", metal::survey, metal::open, metal::open_sensor,
             [](int) { return std::string("metal"); }},
  };
  return kVendors;
}

std::string backend_of(const std::string& device) { return device.substr(0, device.find(':')); }

const Vendor* vendor_of(const std::string& device) {
  for (const Vendor& vendor : vendors()) {
    if (vendor.name == backend_of(device)) return &vendor;
  }
  return nullptr;
}

int index_of(const std::string& device) {
  const size_t colon = device.find(':');
  return colon == std::string::npos ? 0 : std::stoi(device.substr(colon + 1));
}

}  // namespace temper
