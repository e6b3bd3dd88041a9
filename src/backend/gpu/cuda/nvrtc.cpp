#include <algorithm>

#include "backend/gpu/cuda/cuda.h"
#include "backend/gpu/cuda/installation.h"
#include "backend/gpu/module/rtc.h"
#include "base/error.h"
#include "base/files.h"

namespace temper::gpu::cuda {
namespace {

bool knows_chip(const Rtc& nvrtc, int capability) {
  int count = 0;
  nvrtc.call("GetNumSupportedArchs", &count);
  std::vector<int> known(count);
  nvrtc.call("GetSupportedArchs", known.data());
  return std::ranges::count(known, capability) > 0;
}

Compiler compiler_for(const Rtc& nvrtc, int capability) {
  int major = 0;
  int minor = 0;
  nvrtc.call("Version", &major, &minor);
  const std::string name = fmt::format("NVRTC {}.{}", major, minor);
  // Each kernel file holds functions that only its other kernels call (diagnostic 177). Warpgroups
  // need the target sm_90a.
  const std::vector<std::string> options{
      fmt::format("--gpu-architecture=sm_{}{}", capability, capability == 90 ? "a" : ""), "--std=c++14",
      "--diag-suppress=177"};
  return {name, options, [=](const std::string& source) {
            load_beside(nvrtc.library.name(), "libnvrtc-builtins.so.*");
            return nvrtc.compile(name, options, source);
          }};
}

}  // namespace

Compiler open_compiler(int capability, int driver_major_version) {
  if (driver_major_version < kOldestMajorVersion) {
    fail("the NVIDIA driver supports only CUDA {}: install version 525 or later", driver_major_version);
  }
  std::string problem = "NVRTC, NVIDIA's kernel compiler, was not found";
  const auto chosen = environment("TEMPER_NVRTC");
  const auto names = chosen ? std::vector{*chosen} : installed_copies("libnvrtc.so", driver_major_version);
  for (const std::string& name : names) {
    const auto library = SharedLibrary::open(name, chosen ? &problem : nullptr);
    if (!library) continue;
    const Rtc nvrtc{*library, "nvrtc", "CUBIN"};
    Compiler compiler = compiler_for(nvrtc, capability);
    if (knows_chip(nvrtc, capability)) return compiler;
    problem = fmt::format("{} ({}) cannot compile for sm_{}", compiler.name, name, capability);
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
