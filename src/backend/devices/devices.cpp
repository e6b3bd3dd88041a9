#include "backend/devices/devices.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <tuple>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/cpu_sensor.h"
#include "backend/devices/self_check.h"
#include "backend/gpu/cuda/cuda.h"
#include "backend/gpu/cuda/libraries.h"
#include "backend/gpu/gpu_backend.h"
#include "backend/gpu/hip/hip.h"
#include "backend/gpu/metal/metal.h"
#include "base/error.h"
#include "base/log_entry.h"

namespace temper {
namespace {

// What a vendor's folder offers. Failures are Errors.
struct Vendor {
  std::string_view name;
  gpu::Survey (*survey)();
  std::unique_ptr<gpu::Driver> (*open)(int index);
  Sensor (*open_sensor)(int index);
  // Tells a machine's GPUs apart, however each process numbers them.
  std::string (*identity)(int index);
  gpu::NcclCopies (*nccl_copies)() = nullptr;
  gpu::Libraries (*open_libraries)(gpu::Driver&) = nullptr;
};

constexpr std::array kVendors{
    Vendor{"cuda", gpu::cuda::survey, gpu::cuda::open, gpu::cuda::open_sensor, gpu::cuda::identity,
           gpu::cuda::nccl_copies, gpu::cuda::open_libraries},
    Vendor{"rocm", gpu::hip::survey, gpu::hip::open, [](int index) { return gpu::hip::open_sensor(index); },
           gpu::hip::identity, gpu::hip::rccl_copies, gpu::hip::open_libraries},
    Vendor{"metal", gpu::metal::survey, gpu::metal::open, gpu::metal::open_sensor,
           [](int) { return std::string("metal"); }},
};

// The parts of an id such as "cuda:1". The CPU has no vendor, and an id without a number has index 0.
std::string backend_of(const std::string& device) { return device.substr(0, device.find(':')); }

const Vendor* vendor_of(const std::string& device) {
  for (const Vendor& vendor : kVendors) {
    if (vendor.name == backend_of(device)) return &vendor;
  }
  return nullptr;
}

int index_of(const std::string& device) {
  const size_t colon = device.find(':');
  return colon == std::string::npos ? 0 : std::stoi(device.substr(colon + 1));
}

bool allows(const std::string& device, const std::string& backend) {
  return device == "auto" || backend_of(device) == backend;
}

auto merit(const DeviceInfo& device) {
  return std::tuple(device.id != "cpu", !device.integrated, device.memory_bytes);
}

[[noreturn]] void fail_absent(const std::vector<BackendSurvey>& backends, const std::string& device) {
  std::vector<std::string> details;
  for (const auto& [name, found] : backends) {
    if (!allows(device, name)) continue;
    if (!found.problem.empty()) details.push_back(found.problem);
    for (const DeviceInfo& other : found.devices)
      details.push_back(fmt::format("there is {} ({})", other.id, other.name));
  }
  fail(ErrorCode::kNotFound, "device {} is not available: {}", device, fmt::join(details, "; "));
}

std::unique_ptr<Backend> open_gpu(const Vendor& vendor, int index, const DeviceOptions& options) {
  std::unique_ptr<gpu::Driver> driver = vendor.open(index);
  const bool only_kernels = options.portable || options.apple_shapes || options.plain_tiles;
  gpu::Libraries libraries;
  if (vendor.open_libraries != nullptr && !only_kernels) libraries = vendor.open_libraries(*driver);
  return open_checked_gpu(std::move(driver), options, std::move(libraries));
}

}  // namespace

bool is_device_name(const std::string& device) {
  const std::string backend = backend_of(device);
  const bool numbered = backend == "cuda" || backend == "rocm";
  if (device == backend) return numbered || device == "auto" || device == "cpu" || device == "metal";
  const std::string index = device.substr(backend.size() + 1);
  return numbered && !index.empty() && index.find_first_not_of("0123456789") == std::string::npos;
}

std::vector<BackendSurvey> survey_backends(const std::string& device) {
  std::vector<BackendSurvey> backends;
  for (const Vendor& vendor : kVendors) {
    const std::string name(vendor.name);
    if (allows(device, name)) backends.push_back({name, vendor.survey()});
  }
  if (allows(device, "cpu")) backends.push_back({"cpu", {{describe_cpu()}}});
  return backends;
}

DeviceChoice choose_device(const std::vector<BackendSurvey>& backends, const std::string& device) {
  if (!is_device_name(device)) fail("unknown device {}: use auto, cpu, metal, rocm[:N] or cuda[:N]", device);
  const bool numbered = device != backend_of(device);
  std::vector<DeviceInfo> candidates;
  for (const auto& [name, found] : backends) {
    for (const DeviceInfo& each : found.devices) {
      if (numbered ? each.id == device : allows(device, name)) candidates.push_back(each);
    }
  }
  if (candidates.empty()) fail_absent(backends, device);

  std::stable_sort(candidates.begin(), candidates.end(),
                   [](const auto& a, const auto& b) { return merit(a) > merit(b); });
  const DeviceInfo& best = candidates.front();
  if (best.id == "cpu") return {best, device == "auto" ? "no usable GPU, as `temper devices` explains" : ""};
  if (candidates.size() == 1) return {best, ""};
  const DeviceInfo& next = candidates[1];
  if (next.id == "cpu") return {best, "the only usable GPU"};
  if (next.integrated != best.integrated) return {best, "a discrete GPU comes before an integrated one"};
  return {best, "no usable GPU has more memory"};
}

std::unique_ptr<Backend> open_device(const DeviceOptions& options) {
  const std::vector<BackendSurvey> backends = survey_backends(options.device);
  const auto [device, reason] = choose_device(backends, options.device);
  // WSL shows that there is a GPU, but not whose.
  const bool misses_gpu = device.id == "cpu" && gpu::is_wsl();
  for (const auto& [name, found] : backends) {
    const bool seen = found.hardware_seen || (misses_gpu && name != "metal");
    if (seen && !found.problem.empty()) warn("{}: {}", name, found.problem);
  }
  log_entry({.message = fmt::format("Device: {} ({}, {}){}{}", device.id, device.name,
                                    format_bytes(device.memory_bytes), reason.empty() ? "" : ": ", reason),
             .event = {{"name", "device"}}});

  const Vendor* vendor = vendor_of(device.id);
  return vendor != nullptr ? open_gpu(*vendor, index_of(device.id), options) : open_cpu(options.threads);
}

std::unique_ptr<gpu::Driver> open_driver(const std::string& id) {
  TEMPER_ASSERT(vendor_of(id) != nullptr);
  return vendor_of(id)->open(index_of(id));
}

bool has_communicator(const Backend& backend) {
  const Vendor* vendor = vendor_of(backend.info().id);
  return vendor != nullptr && vendor->nccl_copies != nullptr;
}

std::unique_ptr<Communicator> open_communicator(Backend& backend, const std::optional<std::string>& file) {
  TEMPER_ASSERT(has_communicator(backend));
  return gpu::open_nccl(dynamic_cast<gpu::GpuBackend&>(backend).driver(),
                        vendor_of(backend.info().id)->nccl_copies(), file);
}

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

Sensor sensor_of_device(const std::string& id) {
  const Vendor* vendor = vendor_of(id);
  return vendor != nullptr ? vendor->open_sensor(index_of(id)) : cpu::open_sensor();
}

}  // namespace temper
