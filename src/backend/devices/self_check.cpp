#include "backend/devices/self_check.h"

#include "backend/cpu/cpu_backend.h"
#include "backend/gpu/compile/kernel_cache.h"
#include "base/error.h"
#include "base/files.h"

namespace temper {
namespace {

// A cached verdict is one of these, or else what was wrong. A faulting kernel can take the device down, or on
// ROCm the process, so a check is marked as begun before it starts. Ctrl-C can leave that mark too, so only a
// second one counts against the kernel.
constexpr std::string_view kUntried;
constexpr std::string_view kPassed = "passed";
constexpr std::string_view kBegun = "begun";
constexpr std::string_view kBegunTwice = "the check never finished, twice";

std::string key_of(const std::string& identity, const OpCase& each) {
  return gpu::cache_key({identity, each.name}) + ".verdict";
}

// Without the lock, the mark of a check that another process is making would count as a crash.
std::unique_ptr<FileLock> lock_verdict(const std::string& key) {
  try {
    return std::make_unique<FileLock>(gpu::cache_folder() / (key + ".lock"));
  } catch (const Error&) {
    return nullptr;  // no locks on this file system, or an unwritable cache, which write_cached reports
  }
}

}  // namespace

bool SelfCheck::is_open(const std::string& identity, const OpCase& each) {
  const std::string cached = gpu::read_cached(key_of(identity, each)).value_or("");
  return cached == kUntried || cached == kBegun;
}

SelfCheck::Fault SelfCheck::find_fault(const std::string& identity, const Cases& cases, Backend& bench,
                                       bool trust_passes) {
  for (const auto& [name, each] : cases) {
    const std::string key = key_of(identity, each);
    if (trust_passes && gpu::read_cached(key) == kPassed) continue;
    const auto lock = lock_verdict(key);
    const std::string cached = gpu::read_cached(key).value_or("");
    if (cached == kPassed && trust_passes) continue;
    if (cached != kPassed && cached != kUntried && cached != kBegun) {
      return fmt::format("{}; remembered in {}", cached, gpu::cache_folder() / key);
    }
    gpu::write_cached(key, cached == kBegun ? kBegunTwice : kBegun);
    if (Fault fault = try_case(each, bench, key)) return fault;
  }
  return std::nullopt;
}

SelfCheck::Fault SelfCheck::try_case(const OpCase& each, Backend& bench, const std::string& key) {
  try {
    Fault fault = check_case(each, bench, cpu());
    gpu::write_cached(key, fault.value_or(std::string(kPassed)));
    return fault;
  } catch (const Error& refusal) {
    try {
      bench.wait();
    } catch (const Error&) {
      fail("{} stopped in the self-check of {} ({}): run again; kernels that do this twice are avoided",
           bench.info().id, each.name, refusal.what());
    }
    gpu::write_cached(key, kUntried);  // it could not be built or launched now, but may be in the next run
    return refusal.what();
  }
}

Backend& SelfCheck::cpu() {
  if (!cpu_) cpu_ = open_cpu(threads_);
  return *cpu_;
}

}  // namespace temper
