#include "system/shared_library.h"

#include <dlfcn.h>
#include <glob.h>

#include <algorithm>
#include <sstream>

#include "base/error.h"
#include "base/files.h"

namespace temper::gpu {

std::optional<SharedLibrary> SharedLibrary::open(const std::string& name, std::string* problem) {
  if (void* handle = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) return SharedLibrary(name, handle);
  if (problem != nullptr) *problem = dlerror();
  return std::nullopt;
}

SharedLibrary::Symbol SharedLibrary::operator[](const char* symbol) const {
  void* address = dlsym(handle_, symbol);
  if (address == nullptr) fail("{} has no function {}: install a newer version", name_, symbol);
  return {address};
}

std::string SharedLibrary::path_of(const char* symbol) const {
  Dl_info found{};
  return dladdr((*this)[symbol].address, &found) != 0 ? found.dli_fname : name_;
}

SharedLibrary open_one_copy(const std::optional<std::string>& chosen,
                            const std::vector<std::string>& copies) {
  if (chosen) {
    std::string problem;
    if (const auto library = SharedLibrary::open(*chosen, &problem)) return *library;
    throw Error(problem);
  }
  for (const std::string& name : copies) {
    if (const auto library = SharedLibrary::open(name)) return *library;
  }
  fail("it was not found");
}

std::string dotted_version(size_t version) {
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

std::vector<std::string> matching_paths(const std::string& pattern) {
  glob_t found{};
  std::vector<std::string> paths;
  if (glob(pattern.c_str(), 0, nullptr, &found) == 0)
    paths.assign(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  std::reverse(paths.begin(), paths.end());
  return paths;
}

std::vector<std::string> installation_prefixes(const std::vector<std::string>& usual) {
  std::vector<std::string> prefixes;
  for (const char* variable : {"VIRTUAL_ENV", "CONDA_PREFIX"}) {
    if (const auto value = environment(variable)) prefixes.push_back(*value);
  }
  prefixes.insert(prefixes.end(), usual.begin(), usual.end());
  if (const auto home = environment("HOME")) prefixes.push_back(*home + "/.local");
  std::istringstream path(environment("PATH").value_or(""));
  for (std::string folder; std::getline(path, folder, ':');) {
    if (folder.starts_with('/')) prefixes.push_back(folder + "/..");
  }
  return prefixes;
}

}  // namespace temper::gpu
