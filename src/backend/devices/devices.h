#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "backend/communicator.h"
#include "backend/gpu/driver.h"
#include "backend/reading.h"
#include "base/option.h"

// Finding devices and choosing among them.
namespace temper {

bool is_device_name(const std::string& device);

struct DeviceOptions {
  std::string device = "auto";
  int threads = 0;  // for the CPU; 0 is one for each core
  bool plain_tiles = false;
  bool portable = false;      // no vendor's library, and no replay
  bool apple_shapes = false;  // see GpuOptions
  bool self_check = true;     // see checked_gpu.h
  bool allow_cpu_fallback = false;

  void declare(OptionTable& table) {
    const auto add = table.section({"Devices", {}, Recorded::kNo, Shown::kOffPage});
    const std::string names = "auto, cpu, metal, rocm[:N] or cuda[:N]";
    add("device", device, names, {.accepts = is_device_name, .wanted = names, .variable = "TEMPER_DEVICE"});
    add("threads", threads, "CPU threads", {.range = {1, 1024}, .usual = "one for each core"});
    add("portable", portable, "Use only the portable GPU kernels, as on Apple's and AMD's chips");
    add("allow-cpu-fallback", allow_cpu_fallback,
        "Go on, very slowly, if a GPU's matrix or attention kernels fail their self-check");
  }
};

struct BackendSurvey {
  std::string name;  // "cuda"
  gpu::Survey found;
};

// Each backend that could serve `device`; for "auto" that is all of them, with the CPU last.
std::vector<BackendSurvey> survey_backends(const std::string& device = "auto");

struct DeviceChoice {
  DeviceInfo device;
  std::string reason;  // empty where the device was named
};

// The best that `device` allows: a discrete GPU before an integrated one before the CPU, then the most
// memory. A device that is not there is an Error, never a fallback.
DeviceChoice choose_device(const std::vector<BackendSurvey>& backends, const std::string& device);

// Opens the chosen device, and says which it is and why.
std::unique_ptr<Backend> open_device(const DeviceOptions& options);

// The bare driver of a GPU, by its id.
std::unique_ptr<gpu::Driver> open_driver(const std::string& id);

// Whether the device's vendor makes NCCL or a library like it.
bool has_communicator(const Backend& backend);
// That library, from `file` if there is one. If it cannot be used, an Error says why.
std::unique_ptr<Communicator> open_communicator(Backend& backend, const std::optional<std::string>& file);

// What `device` means for the process at `place` among a machine's. They take the GPUs in turn, the best
// first, but only those of its vendor, and no integrated one beside discrete ones. A GPU that is named stays
// as it is.
std::string device_for_process(const std::vector<BackendSurvey>& backends, const std::string& device,
                               int place);

// An identity that is equal for any two processes of a machine that have the same device, whatever their ids.
std::string identity_of_device(const std::string& id);
Sensor sensor_of_device(const std::string& id);

}  // namespace temper
