#include "msl/msl_check.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>
#include <regex>
#include <set>
#include <sstream>

#include "base/error.h"
#include "base/integers.h"
#include "support/support.h"

namespace temper {
namespace {

// The two warnings that are off concern the attribute that stands for `thread`.
constexpr std::string_view kFlags =
    "-x c++ -std=c++14 -target arm64-apple-macos14 -pedantic-errors -Werror -Wno-noderef "
    "-Wno-ignored-attributes "
    "-fno-caret-diagnostics -fno-color-diagnostics -nostdinc -isystem '" MSL_FOLDER "/include'";

// clang prints an address space as its attribute, or as a macro that led to it.
bool names_address_spaces(const std::string& type) {
  static const std::regex space(
      R"(\b(address_space|noderef|device|threadgroup|thread|DEVICE|GROUP|LOCAL)\b)");
  const auto spaces = std::distance(std::sregex_iterator(type.begin(), type.end(), space), {});
  return spaces >= std::ranges::count(type, '*') + std::ranges::count(type, '&');
}

// Takes clang's errors and clang-query's matches, which look like this:
//   kernels/sum.h:7:3: note: "pointer" binds here
//   Binding for "pointer":
//   DEVICE const float *
std::set<std::string> findings_in(const std::string& log) {
  constexpr std::string_view kBefore = ": note: \"";
  constexpr std::string_view kAfter = "\" binds here";
  std::set<std::string> findings;
  std::set<std::pair<std::string, std::string>> pointers;
  std::istringstream lines(log);
  std::string place;
  for (std::string line; std::getline(lines, line);) {
    if (line.find("error: ") != std::string::npos) {
      findings.insert(line);
    } else if (line.ends_with(kAfter)) {
      place = line.substr(0, line.find(kBefore));
      line.resize(line.size() - kAfter.size());
      const std::string rule = line.substr(place.size() + kBefore.size());
      if (rule != "pointer") findings.insert(fmt::format("{}: {}", place, rule));
    } else if (line == "Binding for \"pointer\":" && std::getline(lines, line)) {
      pointers.emplace(place, line);
    }
  }
  for (const auto& [where, type] : pointers) {
    if (!names_address_spaces(type))
      findings.insert(fmt::format("{}: no address space in `{}`", where, type));
  }
  if (findings.empty() && pointers.empty()) fail("cannot read clang-query's output: {}", log);
  return findings;
}

}  // namespace

std::string check_msl(std::span<const std::string> sources) {
  const TemporaryFolder folder;
  for (size_t i = 0; i < sources.size(); ++i)
    folder.write(fmt::format("{}.metal", i), with_extern_group_memory(sources[i]));
  const std::string command =
      fmt::format("cd '{}' && '" MSL_CLANG_QUERY "' -f '" MSL_FOLDER "/rules.query' *.metal -- {} >log 2>&1",
                  folder.path().string(), kFlags);
  const bool finished = std::system(command.c_str()) == 0;
  const std::string log = read_file(folder.path() / "log", kGiB);
  if (!finished) fail("clang-query failed: {}", log);
  return fmt::to_string(fmt::join(findings_in(log), "\n"));
}

}  // namespace temper
