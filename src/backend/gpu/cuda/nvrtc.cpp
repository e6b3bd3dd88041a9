#include <algorithm>

#include "backend/gpu/cuda/cuda.h"
#include "backend/gpu/cuda/installation.h"
#include "backend/gpu/module/rtc_compiler.h"
#include "base/error.h"
#include "base/files.h"

namespace temper::gpu::cuda {
namespace {

std::vector<std::string> candidates(int driver_major_version) {
  if (const auto chosen = environment("TEMPER_NVRTC")) return {*chosen};
  return installed_copies("libnvrtc.so", driver_major_version);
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
    load_beside(library().name(), "libnvrtc-builtins.so.*");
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
  fail("{}: install the CUDA {} toolkit or run `{}`; TEMPER_NVRTC may give the library's path", problem,
       wanted, pip_command("nvidia-cuda-nvrtc", wanted));
}

Prelude prelude() {
  return {
#include "embedded/backend/gpu/cuda/prelude/language.h.inc"
      ,
#include "embedded/backend/gpu/cuda/prelude/tiles.h.inc"
  };
}

}  // namespace temper::gpu::cuda
