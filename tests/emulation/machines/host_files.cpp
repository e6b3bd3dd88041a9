// Preloaded, it stands in for the files in which Linux describes the machine, as far as the variables in
// docs/emulation.md say. Every program that is started loads it, so it uses none of our libraries.

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string>

namespace {

std::optional<std::string> setting(const std::string& name) {
  const char* value = std::getenv(("TEMPER_EMULATED_" + name).c_str());
  return value != nullptr ? std::optional<std::string>(value) : std::nullopt;
}

std::string in_kib(const std::string& bytes) { return std::to_string(std::stoull(bytes) / 1024) + " kB\n"; }

std::optional<std::string> contents_of(std::string_view path) {
  if (path == "/dev/dxg") return setting("WSL");
  if (path.starts_with("/sys/bus/pci/devices/ffff:") && path.ends_with("/mem_info_vram_total"))
    return setting("VRAM");
  const auto total = setting("HOST_MEMORY");
  if (!total) return std::nullopt;
  if (path == "/proc/meminfo")
    return "MemTotal: " + in_kib(*total) +
           "MemAvailable: " + in_kib(setting("HOST_AVAILABLE").value_or(*total));
  if (path == "/proc/self/cgroup") return "0::/\n";
  if (path == "/sys/fs/cgroup/memory.max") return setting("CONTAINER_MEMORY").value_or("max");
  if (path.starts_with("/sys/fs/cgroup/memory.")) return "";  // none of it is used
  return std::nullopt;
}

template <class Function>
Function* real(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's names are reserved

// What std::ifstream calls. It then reads the descriptor, so fmemopen would not do.
extern "C" FILE* fopen64(const char* path, const char* mode) {
  const auto contents = contents_of(path);
  if (!contents) return real<FILE*(const char*, const char*)>("fopen64")(path, mode);
  const int file = memfd_create("emulated", MFD_CLOEXEC);
  return pwrite(file, contents->data(), contents->size(), 0) >= 0 ? fdopen(file, mode) : nullptr;
}

extern "C" int access(const char* path, int mode) noexcept {
  return contents_of(path) ? 0 : real<int(const char*, int)>("access")(path, mode);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
