#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "backend/check/op_table.h"

namespace temper {

// Compares a GPU with the CPU on small cases, and keeps the verdicts on disk. An `identity` is a text that
// stands for all the code under test.
class SelfCheck {
 public:
  using Cases = std::map<std::string, OpCase>;  // by name
  using Fault = std::optional<std::string>;

  explicit SelfCheck(int threads) : threads_(threads) {}

  // Whether the case has no cached verdict yet.
  static bool is_open(const std::string& identity, const OpCase& each);
  // The first fault, found now or remembered. Throws an Error if a case takes the device down.
  Fault find_fault(const std::string& identity, const Cases& cases, Backend& bench, bool trust_passes = true);

  Backend& cpu();

 private:
  Fault try_case(const OpCase& each, Backend& bench, const std::string& key);

  int threads_;
  std::unique_ptr<Backend> cpu_;
};

}  // namespace temper
