#include "system/system_files.h"

#ifdef __APPLE__
#include <mach-o/dyld.h>

#include <array>
#include <climits>
#endif

namespace temper {

Path program_file() {
#ifdef __APPLE__
  std::array<char, PATH_MAX> path{};
  uint32_t size = path.size();
  _NSGetExecutablePath(path.data(), &size);
  return fs::canonical(path.data());
#else
  constexpr const char* kLink = "/proc/self/exe";
  std::error_code unmounted;  // which must not stop a command that never uses the file
  const Path program = fs::read_symlink(kLink, unmounted);
  return unmounted ? kLink : program;
#endif
}

}  // namespace temper
