#include <cerrno>
#include <cstdio>
#include <cstring>

#include <iostream>
#include "base/error.h"
#include "base/json.h"
#include "cli/commands.h"
#include "plan/plan.h"

namespace temper::cli {

void print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    fail("cannot write to standard output: {}", std::strerror(errno));
  }
}

void print_json(const Json& value) { print(to_text(value) + "\n"); }

void print_plan(const Plan& plan, const Backend& backend, bool json) {
  if (json) return print_json(to_json(plan, backend));
  print(fmt::format("On {}: {}\n{}", backend.info().id, describe(plan), describe(plan.memory)));
}

bool report_to_caller(const Json& value) {
  try {
    print_json({{"report", value}});
  } catch (const Error&) {
    return false;  // the caller is gone
  }
  std::string line;
  return std::getline(std::cin, line) && line == "go";
}

}  // namespace temper::cli
