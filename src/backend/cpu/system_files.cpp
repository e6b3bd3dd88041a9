#include "backend/cpu/system_files.h"

#include <fstream>
#include <sstream>

namespace temper::cpu {

std::optional<std::string> text_after(const Path& file, std::string_view key) {
  std::ifstream stream(file);
  for (std::string line; std::getline(stream, line);) {
    if (line.starts_with(key)) return line.substr(key.size());
  }
  return std::nullopt;
}

std::optional<int64_t> number_after(const Path& file, std::string_view key, int skipped) {
  std::istringstream stream(text_after(file, key).value_or(""));
  int64_t number = -1;
  for (int i = 0; i <= skipped; ++i) stream >> number;
  return stream && number >= 0 ? std::optional(number) : std::nullopt;
}

std::optional<double> quantity_in(const Path& file, double per_unit) {
  const auto number = number_after(file);
  return number ? std::optional(static_cast<double>(*number) / per_unit) : std::nullopt;
}

}  // namespace temper::cpu
