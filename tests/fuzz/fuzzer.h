#pragma once

#include <cstdint>
#include <fstream>
#include <string_view>

#include "base/error.h"
#include "base/files.h"

namespace temper {

constexpr const char* kAwkwardText = "<s> It's 2024,\n\n  héllo 世界 🙂<|im_end|></s> ";

// Each fuzzer defines this. It may throw an Error of one line; anything else is a finding.
void fuzz(std::string_view input);

// For a parser that takes a path. The file is in the working folder.
inline Path as_file(std::string_view input) {
  std::filesystem::remove("input");  // overwriting makes some file systems wait for the disk
  std::ofstream file("input", std::ios::binary);
  file << input << std::flush;
  TEMPER_ASSERT(file.good());
  return "input";
}

}  // namespace temper

// NOLINTNEXTLINE(misc-definitions-in-headers): a fuzzer is one source file
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    temper::fuzz({reinterpret_cast<const char*>(data), size});
  } catch (const temper::Error& error) {
    TEMPER_ASSERT(std::string_view(error.what()).find('\n') == std::string_view::npos);
  }
  return 0;
}
