#include "backend/gpu/cuda/libraries.h"

#include "backend/gpu/cuda/installation.h"
#include "backend/gpu/module/blaslt.h"
#include "base/error.h"
#include "base/files.h"

namespace temper::gpu::cuda {
namespace {

struct Wanted {
  std::string_view name;
  const char* variable;
  std::string_view work;
  std::string install;
  std::function<bool(const ops::Op&)> suits;
  std::vector<std::string> copies;
  std::function<std::shared_ptr<Library>(const SharedLibrary&)> open;
};

void add(Libraries& libraries, const Wanted& wanted) {
  if (environment(wanted.variable) == "off") return;
  try {
    libraries.found.push_back(wanted.open(open_one_copy(environment(wanted.variable), wanted.copies)));
  } catch (const Error& error) {
    libraries.missing.push_back(
        {wanted.suits,
         fmt::format("{} cannot be used ({}), so {} on the portable kernels, which is slower: run `{}`, "
                     "or set {} to the library's path or to off",
                     wanted.name, error.what(), wanted.work, wanted.install, wanted.variable)});
  }
}

int driver_major_version() {
  int (*get_version)(int*) = SharedLibrary::open("libcuda.so.1").value()["cuDriverGetVersion"];
  int version = 0;
  get_version(&version);
  return version / 1000;
}

}  // namespace

Libraries open_libraries(Driver& opened) {
  auto& driver = dynamic_cast<ModuleDriver&>(opened);
  Libraries libraries;
  if (!driver.chip().matrix_unit) return libraries;  // no bf16 before sm_80
  const int major = driver_major_version();
  add(libraries, {"cuBLASLt", "TEMPER_CUBLASLT", "matrix products run", pip_command("nvidia-cublas", major),
                  blaslt::suits, installed_copies("libcublasLt.so", major),
                  [&](const SharedLibrary& library) { return open_cublas(library, driver); }});

  // On other chips cuDNN pads packed rows to the longest, which takes too much memory.
  const std::string& target = driver.chip().target;
  if (target != "sm_90" && !target.starts_with("sm_10")) return libraries;
  add(libraries,
      {"cuDNN", "TEMPER_CUDNN", "attention runs", fmt::format("pip install -U nvidia-cudnn-cu{}", major),
       [chip = driver.chip()](const ops::Op& op) { return suits_cudnn(op, chip); },
       installed_copies("libcudnn.so.9"),
       [&](const SharedLibrary& library) { return open_cudnn(library, driver, major); }});
  return libraries;
}

NcclCopies nccl_copies() {
  return {"NCCL", installed_copies("libnccl.so.2"),
          fmt::format("run `pip install -U nvidia-nccl-cu{}`", driver_major_version())};
}

}  // namespace temper::gpu::cuda
