#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "backend/check/op_table.h"
#include "backend/devices/devices.h"
#include "backend/gpu/library.h"

namespace temper {

struct Verdict {
  std::optional<std::string> fault;
  bool lasting = true;  // or else the next run tries again
};

// The fault that is cached under `key`, or else the one that `trial` finds. Processes take turns at a trial,
// and one that has twice failed to return is a fault.
std::optional<std::string> remembered_fault(const std::string& key, const std::function<Verdict()>& trial,
                                            bool trust_passes = true);

// Whether such a fault is of a trial that did not return.
bool is_crash(const std::string& fault);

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
  Verdict try_case(const OpCase& each, Backend& bench);

  int threads_;
  std::unique_ptr<Backend> cpu_;
};

// A GPU with a self-check, unless the options turn it off. Before an op first runs, its kernels are compared
// with the CPU on small cases, and the verdict is cached beside them. An op whose kernels do not build or are
// wrong moves to another of their shapes, to plain tiles, or else to the CPU, with a warning. A heavy op on
// the CPU is an Error instead, unless the options allow it. Libraries are tried in the same way, and what
// they fail moves to the portable kernels.
std::unique_ptr<Backend> open_checked_gpu(std::unique_ptr<gpu::Driver> driver, const DeviceOptions& options,
                                          gpu::Libraries libraries = {});

}  // namespace temper
