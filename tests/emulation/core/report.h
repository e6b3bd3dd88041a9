#pragma once

#include <string_view>

namespace temper::emulator {

constexpr int kViolationStatus = 70;

// A line on standard error, for what the vendor's error code leaves unsaid.
void report(std::string_view line);

// Reports a broken rule that the program could overlook, such as a leak or a double free, and makes the
// process end with kViolationStatus. It may be called from a stand-in library's static destructors.
void violation(std::string_view line);

}  // namespace temper::emulator
