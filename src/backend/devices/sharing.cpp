#include "backend/devices/sharing.h"

#include <algorithm>

#include "backend/devices/vendors.h"

namespace temper {

std::string device_for_process(const std::vector<BackendSurvey>& backends, const std::string& device,
                               int place) {
  const DeviceInfo best = choose_device(backends, device).device;
  if (device != backend_of(device)) return device;
  std::vector<DeviceInfo> peers =
      std::ranges::find(backends, backend_of(best.id), &BackendSurvey::name)->found.devices;
  std::erase_if(peers, [&](const DeviceInfo& each) { return each.integrated != best.integrated; });
  std::ranges::stable_sort(peers, std::greater(), &DeviceInfo::memory_bytes);
  return peers.size() == 1 ? device : peers[place % peers.size()].id;
}

std::string identity_of_device(const std::string& id) {
  const Vendor* vendor = vendor_of(id);
  return vendor != nullptr ? vendor->identity(index_of(id)) : id;
}

}  // namespace temper
