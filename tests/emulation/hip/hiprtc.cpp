// Stands in for libhiprtc.so.7.

#include <algorithm>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <regex>

#include "base/error.h"
#include "emulation/core/module.h"
#include "emulation/core/report.h"
#include "emulation/hip/chips.h"

namespace temper::emulator {
namespace {

// Values of hiprtcResult.
enum Result { kSuccess = 0, kInvalidInput = 3, kInvalidProgram = 4, kCompilation = 6 };

struct Program {
  std::string source;
  std::string log;
  std::string code;
};

struct Programs {
  std::mutex mutex;
  std::map<void*, std::unique_ptr<Program>> live;

  ~Programs() {
    if (!live.empty()) violation(fmt::format("{} hipRTC programs were never destroyed", live.size()));
  }
} programs;

template <class Action>
int with_program(void* handle, Action action) {
  const std::lock_guard lock(programs.mutex);
  const auto found = programs.live.find(handle);
  return found == programs.live.end() ? kInvalidProgram : action(*found->second);
}

// Unlike NVRTC's, the log has no terminating zero.
int give_size(void* handle, std::string Program::* text, size_t* size) {
  if (size == nullptr) return kInvalidInput;
  return with_program(handle, [&](const Program& program) {
    *size = (program.*text).size();
    return kSuccess;
  });
}

int give_text(void* handle, std::string Program::* text, char* to) {
  if (to == nullptr) return kInvalidInput;
  return with_program(handle, [&](const Program& program) {
    (program.*text).copy(to, std::string::npos);
    return kSuccess;
  });
}

// Turns clang's attributes into the keywords that rewrite_kernel_syntax knows, and records the size of the
// kernel's group memory, as a code object does.
std::string rewrite_attributes(const std::string& source) {
  const std::regex shared(R"(__attribute__\(\(shared\)\) (\w+))");
  const std::regex global(
      R"(extern "C"[\s\\]+__attribute__\(\(global,[\s\\]+amdgpu_flat_work_group_size\(\w+, (\w+)\),[\s\\]+)"
      R"(amdgpu_waves_per_eu\(\w+\)\)\)[\s\\]+void )");
  std::smatch variable;
  const std::string bytes = std::regex_search(source, variable, shared) ? variable.format("sizeof($1)") : "0";
  const std::string entry = fmt::format(
      R"(static_assert({0} <= {1}, "local memory exceeds limit"); extern "C" const unsigned group_segment_size = {0}; )"
      R"(extern "C" __global__ void __launch_bounds__($1) )",
      bytes, kAmdGroupBytes);
  return std::regex_replace(std::regex_replace(source, global, entry), shared, "__shared__ $1");
}

// Empty assembly only guides the GPU's compiler, and names registers that the host lacks.
std::string without_empty_assembly(const std::string& source) {
  return std::regex_replace(source, std::regex(R"(asm volatile\("" : "\+v"\(\w+\)\))"), "");
}

std::string compile_source(const std::string& source, std::span<const char* const> options) {
  CompileOptions settings{
      "emulation/hip/prefix.h", {"-std=c++17", "-Wno-ignored-attributes", "-Wno-psabi"}, {MATRIX_LIBRARY}};
  constexpr std::string_view kArchitecture = "--offload-arch=";
  const AmdChip* chip = nullptr;
  bool wide_waves = false;
  for (const std::string_view option : options) {
    if (option.starts_with(kArchitecture)) {
      chip = find_amd_chip(option.substr(kArchitecture.size()));
      if (chip == nullptr) std::abort();  // as hipRTC 6.3 does
    } else if (option == "-mwavefrontsize64") {
      wide_waves = true;
    } else if (option.starts_with("-std=") || option == "-fno-strict-aliasing") {
      settings.flags.emplace_back(option);
    } else if (option != "-O3") {
      fail("error: unknown argument: '{}'", option);
    }
  }
  if (chip == nullptr)
    fail("without --offload-arch, hipRTC asks the GPU, which a forked process must not do");
  settings.flags.push_back(fmt::format("-D__{}__", chip->target));
  settings.flags.push_back(fmt::format("-D__GFX{}__", chip->major));
  return compile(rewrite_kernel_syntax(rewrite_attributes(without_empty_assembly(source))) +
                     fmt::format("\nextern \"C\" const char code_target[] = \"{}\";"
                                 "\nextern \"C\" const unsigned wavefront_size = {};\n",
                                 chip->target, wide_waves || chip->major < 10 ? 64 : 32),
                 settings);
}

}  // namespace

extern "C" {

int hiprtcCreateProgram(void** handle, const char* source, const char* /*name*/, int header_count,
                        const char* const* /*headers*/, const char* const* /*header_names*/) {
  if (handle == nullptr) return kInvalidProgram;
  if (source == nullptr || header_count != 0) return kInvalidInput;
  const std::lock_guard lock(programs.mutex);
  auto program = std::make_unique<Program>(Program{.source = source});
  *handle = program.get();
  programs.live[*handle] = std::move(program);
  return kSuccess;
}

int hiprtcDestroyProgram(void** handle) {
  const std::lock_guard lock(programs.mutex);
  if (handle == nullptr) return kInvalidInput;
  return programs.live.erase(*handle) == 1 ? kSuccess : kInvalidProgram;
}

int hiprtcCompileProgram(void* handle, int count, const char* const* options) {
  return with_program(handle, [&](Program& program) {
    try {
      program.code = compile_source(program.source, {options, static_cast<size_t>(count)});
      return kSuccess;
    } catch (const Error& error) {
      program.log = error.what();
      return kCompilation;
    }
  });
}

int hiprtcGetCodeSize(void* handle, size_t* size) { return give_size(handle, &Program::code, size); }
int hiprtcGetCode(void* handle, char* to) { return give_text(handle, &Program::code, to); }
int hiprtcGetProgramLogSize(void* handle, size_t* size) { return give_size(handle, &Program::log, size); }
int hiprtcGetProgramLog(void* handle, char* to) { return give_text(handle, &Program::log, to); }

}  // extern "C"

}  // namespace temper::emulator
