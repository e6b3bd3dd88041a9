#include "emulation/core/module.h"

#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <link.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <regex>

#include "base/error.h"
#include "base/files.h"
#include "base/integers.h"

namespace temper::emulator {
namespace {

class WorkFolder {
 public:
  WorkFolder() {
    std::string name = std::filesystem::temp_directory_path() / "temper-emulator-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) fail("cannot make {}: {}", name, std::strerror(errno));
    path_ = name;
  }

  ~WorkFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  std::string operator/(const char* name) const { return path_ / name; }

 private:
  Path path_;
};

bool run(std::vector<std::string> command, const std::string& log) {
  std::vector<char*> arguments(command.size() + 1);
  for (size_t i = 0; i < command.size(); ++i) arguments[i] = command[i].data();
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
  pid_t child = 0;
  const int error = posix_spawn(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) fail("cannot start {}: {}", command[0], std::strerror(error));
  int status = 0;
  while (waitpid(child, &status, 0) < 0) {
    if (errno != EINTR) fail("cannot wait for {}: {}", command[0], std::strerror(errno));
  }
  return status == 0;
}

// clang-format off
std::vector<std::string> own_flags() {
  return {"-std=c++14", "-O1", "-nostdinc", "-I", EMULATOR_INCLUDE, "-fno-exceptions", "-fno-rtti",
          "-fno-strict-aliasing", "-fno-math-errno", "-fno-caret-diagnostics", "-Werror=return-type",
          "-fsanitize=alignment", "-fsanitize-trap=alignment",
          // Unrolled kernels take several times as long to compile.
          "-D_Pragma(text)=", "-Wno-builtin-macro-redefined",
          // The chain of return addresses tells one barrier from another, so calls are neither copied nor merged.
          "-fno-omit-frame-pointer", "-fno-optimize-sibling-calls", "-fconvergent-functions",
          "-mllvm", "-disable-tail-duplicate", "-mllvm", "-tail-dup-placement=false",
          "-mllvm", "-enable-tail-merge=false",
          "-shared", "-fPIC", "-nostdlib", "-Wl,-Bsymbolic"};
}
// clang-format on

}  // namespace

std::string compile(const std::string& source, const CompileOptions& options) {
  const WorkFolder folder;
  const std::regex cast(R"(\*(static|reinterpret)_cast<)");
  write_file(folder / "kernel.cpp", std::regex_replace(source, cast, "*::temper::emulator::aligned_cast<"));
  std::vector<std::string> command = own_flags();
  command.insert(command.begin(), EMULATOR_CLANG);
  command.insert(command.end(), options.flags.begin(), options.flags.end());
  command.insert(command.end(), {"-include", options.prefix, folder / "kernel.cpp", "-o",
                                 folder / "kernel.so", EMULATOR_LIBRARY});
  command.insert(command.end(), options.libraries.begin(), options.libraries.end());
  if (!run(command, folder / "log")) throw Error(read_file(folder / "log", 64 * kMiB));
  return read_file(folder / "kernel.so", 64 * kMiB);
}

std::string rewrite_kernel_syntax(const std::string& source) {
  // The parameters hold no parentheses. Group 2 is the bound, 3 the name and 4 the parameters.
  const std::regex global(R"(__global__ void (__launch_bounds__\((\w+)[^)]*\)[\s\\]*)?(\w+)(\([^()]*\)))");
  const std::regex shared(R"((?:extern )?__shared__ (?:__align__\(\w+\) )?([\w ]+) (\w+)(\[\w*\])?;)");
  std::string text;
  auto rest = source.begin();
  for (std::sregex_iterator match(source.begin(), source.end(), global), end; match != end; ++match) {
    const std::string signature = std::regex_replace(match->format("$3$4"), std::regex(R"(\\?\n)"), "");
    text.append(rest, (*match)[0].first);
    text += match->format("void $3$4;");
    text += fmt::format(" EMULATOR_ENTRY_POINT({}, {}) void {}", match->str(3),
                        (*match)[2].matched ? match->str(2) : "1024", signature);
    rest = (*match)[0].second;
  }
  text.append(rest, source.end());
  return std::regex_replace(
      text, shared, "$1 (&$2)$3 = *reinterpret_cast<$1 (*)$3>(::temper::emulator::position().group_memory);");
}

Module::Module(const void* image) {
  if (std::strncmp(static_cast<const char*>(image), ELFMAG, SELFMAG) != 0)
    fail("this is not a compiled kernel");
  Elf64_Ehdr header;
  std::memcpy(&header, image, sizeof(header));
  const size_t size = header.e_shoff + size_t{header.e_shnum} * header.e_shentsize;  // that table comes last
  const WorkFolder folder;
  write_file(folder / "kernel.so", {static_cast<const char*>(image), size});
  handle_ = dlopen((folder / "kernel.so").c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle_ == nullptr) fail("cannot load a kernel: {}", dlerror());
}

Module::~Module() { dlclose(handle_); }

const EntryPoint* Module::entry_point(const std::string& name) const {
  return static_cast<const EntryPoint*>(dlsym(handle_, ("entry_point_" + name).c_str()));
}

std::span<std::byte> Module::variable(const std::string& name) const {
  void* address = dlsym(handle_, name.c_str());
  Dl_info info;
  void* symbol = nullptr;
  if (address == nullptr || dladdr1(address, &info, &symbol, RTLD_DL_SYMENT) == 0 || symbol == nullptr)
    return {};
  return {static_cast<std::byte*>(address), static_cast<const Elf64_Sym*>(symbol)->st_size};
}

}  // namespace temper::emulator
