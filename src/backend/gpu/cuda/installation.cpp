#include "backend/gpu/cuda/installation.h"

#include <fmt/format.h>

#include "base/files.h"
#include "system/shared_library.h"

namespace temper::gpu::cuda {

std::vector<std::string> installed_copies(const std::string& file) {
  std::vector<std::string> prefixes;
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    if (const auto value = environment(variable)) prefixes.push_back(*value);
  }
  for (const std::string& prefix : installation_prefixes({"/usr/local/cuda*", "/opt/cuda"}))
    prefixes.push_back(prefix);

  std::vector<std::string> names{file};
  for (const std::string& prefix : prefixes) {
    for (const char* below : {"lib64", "lib", "lib/python3*/*-packages/nvidia/*/lib"}) {
      for (const std::string& path : matching_paths(fmt::format("{}/{}/{}", prefix, below, file)))
        names.push_back(path);
    }
  }
  return names;
}

std::vector<std::string> installed_copies(const std::string& stem, int driver_major_version) {
  std::vector<std::string> names;
  for (int major = driver_major_version; major >= kOldestMajorVersion; --major) {
    for (const std::string& name : installed_copies(fmt::format("{}.{}", stem, major))) names.push_back(name);
  }
  return names;
}

void load_beside(const std::string& library, const std::string& pattern) {
  const Path folder = Path(library).parent_path();
  if (folder.empty()) return;
  for (const std::string& path : matching_paths(folder / pattern)) SharedLibrary::open(path);
}

std::string pip_command(const std::string& package, int major_version) {
  return major_version == 12 ? fmt::format("pip install {}-cu12", package)
                             : fmt::format("pip install '{}=={}.*'", package, major_version);
}

}  // namespace temper::gpu::cuda
