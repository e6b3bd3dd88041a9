#include "backend/devices/sensors.h"

#include "backend/cpu/cpu_sensor.h"
#include "backend/devices/devices.h"
#include "backend/devices/vendors.h"
#include "base/json.h"

namespace temper {

Reading Sensors::read(const std::string& device_id) {
  const Vendor* vendor = vendor_of(device_id);
  if (!is_device_name(device_id) || (vendor == nullptr && device_id != "cpu")) return {};
  const std::scoped_lock lock(mutex_);
  try {
    if (!open_.contains(device_id))
      open_[device_id] = vendor != nullptr ? vendor->open_sensor(index_of(device_id)) : cpu::open_sensor();
    return open_.at(device_id)();
  } catch (const std::exception&) {
    return {};  // the device or its library is not there
  }
}

Json to_json(const Reading& reading) {
  return {{"memory_used_bytes", or_null(reading.memory_used_bytes)},
          {"memory_total_bytes", or_null(reading.memory_total_bytes)},
          {"load_percent", or_null(reading.load_percent)},
          {"temperature_celsius", or_null(reading.temperature_celsius)},
          {"power_watts", or_null(reading.power_watts)}};
}

}  // namespace temper
