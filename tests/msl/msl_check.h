#pragma once

#include <span>
#include <string>

// A static check of Metal Shading Language for machines without Apple's compiler. clang reads each text as
// C++14 with numbered address spaces, against the headers in include/, and rules.query adds what it does not
// refuse. It is stricter than Metal in one way: a struct in device or group memory cannot be copied whole.
namespace temper {

// Only the entry point may declare group memory, which C++ then allows as an `extern` variable.
inline std::string with_extern_group_memory(std::string source) {
  return source.insert(source.find("threadgroup Shared shared;"), "extern ");
}

// A line for each distinct finding, with its file and line. Empty if the texts pass.
std::string check_msl(std::span<const std::string> sources);

}  // namespace temper
