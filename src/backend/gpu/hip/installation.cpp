#include <array>
#include <cstdlib>

#include "backend/gpu/driver.h"
#include "backend/gpu/hip/hip.h"
#include "base/error.h"
#include "base/files.h"

namespace temper::gpu::hip {
namespace {

constexpr int kOldestMajorVersion = 6;
// The loader takes no pattern. Later versions are found by their folder.
constexpr int kNewestMajorVersionByName = 12;
// Shell patterns, newest first. PyTorch's wheels leave the version out.
constexpr std::array kSuffixes{".so.[1-9][0-9]", ".so.[6-9]", ".so"};

// Each prefix may be an installation of ROCm, or hold Python packages that bring one.
void add_runtimes(const std::string& prefix, std::vector<std::string>& names) {
  for (const char* below : {"/lib", "/lib64", "/core*/lib", "/lib/python3*/*-packages/_rocm_sdk_core/lib",
                            "/lib/python3*/*-packages/torch/lib"}) {
    for (const char* suffix : kSuffixes) {
      for (const std::string& path : matching_paths(prefix + below + "/libamdhip64" + suffix))
        names.push_back(path);
    }
  }
}

std::vector<std::string> candidates() {
  std::vector<std::string> names;
  if (const auto chosen = environment("TEMPER_ROCM")) {
    add_runtimes(*chosen, names);
    if (names.empty()) fail("TEMPER_ROCM is {}, which has no lib/libamdhip64.so of ROCm 6 or later", *chosen);
    return names;
  }
  if (const auto prefix = environment("ROCM_PATH")) add_runtimes(*prefix, names);
  // Bare names are for the system's loader.
  for (int major = kNewestMajorVersionByName; major >= kOldestMajorVersion; --major)
    names.push_back(fmt::format("libamdhip64.so.{}", major));
  for (const std::string& prefix : installation_prefixes({"/opt/rocm", "/opt/rocm-*"}))
    add_runtimes(prefix, names);
  return names;
}

SharedLibrary open_file(const Path& path) {
  std::string problem;
  if (auto library = SharedLibrary::open(path, &problem)) return *library;
  // conda's builds, for one, need a newer C++ library than the system's, which is loaded by now.
  fail("cannot load {} ({}): try with LD_LIBRARY_PATH={}", path, problem, path.parent_path());
}

Path compiler_beside(const Path& runtime) {
  const std::string name = runtime.filename();
  Path compiler = runtime.parent_path() / ("libhiprtc" + name.substr(name.find('.')));
  if (!path_exists(compiler))
    fail("{} is missing: install hipRTC, ROCm's kernel compiler, beside its runtime", compiler);
  return compiler;
}

Installation open_installation(const Path& path) {
  // Two runtimes cannot share a process, so one without its compiler is passed over before it is loaded.
  const Path compiler = compiler_beside(path);
  const SharedLibrary runtime = open_file(path);
  // hiprtcVersion gives 9.0 in every release.
  int (*runtime_version)(int*) = runtime["hipRuntimeGetVersion"];
  int number = 0;
  if (const int status = runtime_version(&number))
    fail("{} cannot start (error {}): does `rocminfo` work?", path, status);
  const int major = number / 10'000'000, minor = number / 100'000 % 100;
  const std::string version = fmt::format("{}.{}.{}", major, minor, number % 100'000);
  if (major < kOldestMajorVersion) fail("{} is HIP {}: install ROCm 6 or later", path, version);
  return {runtime, open_file(compiler), version, major, minor};
}

}  // namespace

Installation find_installation() {
  // Before 7.13, ROCm looks for WSL's device only when told. A value that the user has set stays.
  if (is_wsl()) setenv("HSA_ENABLE_DXG_DETECTION", "1", 0);
  std::string first_problem;
  for (const std::string& name : candidates()) {
    try {
      if (Path(name).has_parent_path()) return open_installation(name);
      if (const auto found = SharedLibrary::open(name)) return open_installation(found->path_of("hipMalloc"));
    } catch (const Error& error) {
      if (first_problem.empty()) first_problem = error.what();
    }
  }
  if (!first_problem.empty()) throw Error(first_problem);
  fail(
      "no ROCm 6 or later (libamdhip64 and libhiprtc): if this machine has an AMD GPU, install ROCm's HIP "
      "runtime{}, or set ROCM_PATH to where it is",
      is_wsl() ? " and, for WSL, librocdxg" : "");
}

NcclCopies rccl_copies() {
  const Path folder = Path(find_installation().runtime.name()).parent_path();
  return {"RCCL", {folder / "librccl.so.1", folder / "librccl.so"}, fmt::format("install it in {}", folder)};
}

}  // namespace temper::gpu::hip
