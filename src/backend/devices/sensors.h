#pragma once

#include <map>
#include <mutex>
#include <string>

#include "backend/reading.h"
#include "base/json_fwd.h"

namespace temper {

// Live readings of the devices that `temper devices` lists. Any thread may read. Reading is cheap, never
// throws and makes no GPU context. The CPU's load and power are means since its last reading, so the first
// reading takes a tenth of a second.
class Sensors {
 public:
  // `device_id` is such as "cpu" or "cuda:0". Nothing is known of a device that is not there.
  Reading read(const std::string& device_id);

 private:
  std::mutex mutex_;
  std::map<std::string, Sensor> open_;
};

// Each field is a number or null.
Json to_json(const Reading& reading);

}  // namespace temper
