#include "backend/devices/sensors.h"

#include "backend/devices/devices.h"
#include "base/json.h"

namespace temper {

Reading Sensors::read(const std::string& device_id) {
  if (!is_device_name(device_id) || device_id == "auto") return {};
  const std::scoped_lock lock(mutex_);
  try {
    if (!open_.contains(device_id)) open_[device_id] = sensor_of_device(device_id);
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
