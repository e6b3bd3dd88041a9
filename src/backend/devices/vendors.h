#pragma once

#include <span>
#include <string>
#include <string_view>

#include "backend/gpu/library.h"
#include "backend/reading.h"

namespace temper {

// What a vendor's folder offers. Failures are Errors.
struct Vendor {
  std::string_view name;
  gpu::Survey (*survey)();
  std::unique_ptr<gpu::Driver> (*open)(int index);
  Sensor (*open_sensor)(int index);
  // Tells a machine's GPUs apart, however each process numbers them.
  std::string (*identity)(int index);
  gpu::Libraries (*open_libraries)(gpu::Driver&) = nullptr;
};

std::span<const Vendor> vendors();

// The parts of an id such as "cuda:1". The CPU has no vendor, and an id without a number has index 0.
std::string backend_of(const std::string& device);
const Vendor* vendor_of(const std::string& device);
int index_of(const std::string& device);

}  // namespace temper
