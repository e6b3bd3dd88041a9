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

std::optional<std::string> remembered_fault(const std::string& key, const std::function<Verdict()>& trial,
                                            bool trust_passes) {
  if (trust_passes && gpu::read_cached(key) == kPassed) return std::nullopt;
  const auto lock = lock_verdict(key);
  const std::string cached = gpu::read_cached(key).value_or("");
  if (cached == kPassed && trust_passes) return std::nullopt;
  if (cached != kPassed && cached != kUntried && cached != kBegun)
    return fmt::format("{}; remembered in {}", cached, gpu::cache_folder() / key);
  gpu::write_cached(key, cached == kBegun ? kBegunTwice : kBegun);
  const Verdict verdict = trial();
  gpu::write_cached(key,
                    verdict.lasting ? verdict.fault.value_or(std::string(kPassed)) : std::string(kUntried));
  return verdict.fault;
}

bool is_crash(const std::string& fault) { return fault.starts_with(kBegunTwice); }

bool SelfCheck::is_open(const std::string& identity, const OpCase& each) {
  const std::string cached = gpu::read_cached(key_of(identity, each)).value_or("");
  return cached == kUntried || cached == kBegun;
}

SelfCheck::Fault SelfCheck::find_fault(const std::string& identity, const Cases& cases, Backend& bench,
                                       bool trust_passes) {
  for (const auto& named : cases) {
    const OpCase& each = named.second;
    const auto trial = [&] { return try_case(each, bench); };
    if (Fault fault = remembered_fault(key_of(identity, each), trial, trust_passes)) return fault;
  }
  return std::nullopt;
}

Verdict SelfCheck::try_case(const OpCase& each, Backend& bench) {
  try {
    return {check_case(each, bench, cpu())};
  } catch (const Error& refusal) {
    try {
      bench.wait();
    } catch (const Error&) {
      fail("{} stopped in the self-check of {} ({}): run again; kernels that do this twice are avoided",
           bench.info().id, each.name, refusal.what());
    }
    return {refusal.what(), false};  // it could not be built or launched now, but may be in the next run
  }
}

Backend& SelfCheck::cpu() {
  if (!cpu_) cpu_ = open_cpu(threads_);
  return *cpu_;
}

}  // namespace temper
