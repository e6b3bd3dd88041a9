#include "backend/gpu/shared_library.h"

#include <dlfcn.h>
#include <glob.h>

#include <algorithm>

#include "base/error.h"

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

std::vector<std::string> matching_paths(const std::string& pattern) {
  glob_t found{};
  std::vector<std::string> paths;
  if (glob(pattern.c_str(), 0, nullptr, &found) == 0)
    paths.assign(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  std::reverse(paths.begin(), paths.end());
  return paths;
}

}  // namespace temper::gpu
