#include <algorithm>

#include "backend/gpu/cuda/cuda.h"
#include "backend/gpu/rtc_compiler.h"
#include "base/error.h"
#include "base/files.h"

namespace temper::gpu::cuda {
namespace {

constexpr int kOldestMajorVersion = 12;

// NVRTC is no part of the driver. It comes with the toolkit, with conda, and with PyTorch's pip packages.
std::vector<std::string> folder_patterns() {
  std::vector<std::string> prefixes;
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    if (const auto value = environment(variable)) prefixes.push_back(*value);
  }
  for (const std::string& prefix : installation_prefixes({"/usr/local/cuda*", "/opt/cuda"}))
    prefixes.push_back(prefix);

  std::vector<std::string> patterns;
  for (const std::string& prefix : prefixes) {
    for (const char* below : {"/lib64", "/lib", "/lib/python3*/*-packages/nvidia/*/lib"})
      patterns.push_back(prefix + below);
  }
  return patterns;
}

// Newest first.
std::vector<std::string> candidates(int driver_major_version) {
  if (const auto chosen = environment("TEMPER_NVRTC")) return {*chosen};
  std::vector<std::string> names;
  for (int major = driver_major_version; major >= kOldestMajorVersion; --major) {
    names.push_back(fmt::format("libnvrtc.so.{}", major));
    for (const std::string& folder : folder_patterns()) {
      for (const std::string& path : matching_paths(fmt::format("{}/libnvrtc.so.{}", folder, major)))
        names.push_back(path);
    }
  }
  return names;
}

class Nvrtc final : public RtcCompiler {
 public:
  Nvrtc(SharedLibrary library, int capability)
      : RtcCompiler(std::move(library), {"nvrtc", "CUBIN"}), capability_(capability) {}

  bool knows_chip() const {
    int count = 0;
    call("GetNumSupportedArchs", &count);
    std::vector<int> known(count);
    call("GetSupportedArchs", known.data());
    return std::find(known.begin(), known.end(), capability_) != known.end();
  }

  std::string name() const override {
    int major = 0;
    int minor = 0;
    call("Version", &major, &minor);
    return fmt::format("NVRTC {}.{}", major, minor);
  }

  std::vector<std::string> options() const override {
    // Each kernel file holds functions that only its other kernels call (diagnostic 177).
    return {fmt::format("--gpu-architecture=sm_{}", capability_), "--std=c++14", "--diag-suppress=177"};
  }

  std::string compile(const std::string& source) const override {
    // NVRTC opens this by its bare name, which the loader cannot find in a folder off its path.
    const Path folder = Path(library().name()).parent_path();
    if (!folder.empty()) {
      for (const std::string& path : matching_paths(folder / "libnvrtc-builtins.so.*"))
        SharedLibrary::open(path);
    }
    return RtcCompiler::compile(source);
  }

 private:
  int capability_;
};

}  // namespace

std::unique_ptr<Compiler> open_compiler(int capability, int driver_major_version) {
  if (driver_major_version < kOldestMajorVersion) {
    fail("the NVIDIA driver supports only CUDA {}: install version 525 or later", driver_major_version);
  }
  std::string problem = "NVRTC, NVIDIA's kernel compiler, was not found";
  for (const std::string& name : candidates(driver_major_version)) {
    const auto library = SharedLibrary::open(name, environment("TEMPER_NVRTC") ? &problem : nullptr);
    if (!library) continue;
    auto compiler = std::make_unique<Nvrtc>(*library, capability);
    if (compiler->knows_chip()) return compiler;
    problem = fmt::format("{} ({}) cannot compile for sm_{}", compiler->name(), name, capability);
  }
  // CUDA 13 dropped the chips before sm_75.
  const int wanted = capability < 75 ? 12 : driver_major_version;
  fail("{}: install the CUDA {} toolkit or run `pip install {}`; TEMPER_NVRTC may give the library's path",
       problem, wanted,
       wanted == 12 ? "nvidia-cuda-nvrtc-cu12" : fmt::format("'nvidia-cuda-nvrtc=={}.*'", wanted));
}

Prelude prelude() {
  return {
#include "embedded/backend/gpu/cuda/prelude/language.h.inc"
      ,
#include "embedded/backend/gpu/cuda/prelude/tiles.h.inc"
  };
}

}  // namespace temper::gpu::cuda
