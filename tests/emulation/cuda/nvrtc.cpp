// Stands in for libnvrtc.so.13.

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>

#include "base/error.h"
#include "emulation/core/module.h"
#include "emulation/core/report.h"
#include "emulation/cuda/inline_ptx.h"

namespace temper::emulator {
namespace {

// Values of nvrtcResult.
enum Result { kSuccess = 0, kInvalidInput = 3, kInvalidProgram = 4, kInvalidOption = 5, kCompilation = 6 };

constexpr std::array kArchitectures{75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121};

struct Program {
  std::string source;
  std::string log;
  std::string cubin;
};

struct Programs {
  std::mutex mutex;
  std::map<void*, std::unique_ptr<Program>> live;

  ~Programs() {
    if (!live.empty()) violation(fmt::format("{} NVRTC programs were never destroyed", live.size()));
  }
} programs;

template <class Action>
int with_program(void* handle, Action action) {
  const std::lock_guard lock(programs.mutex);
  const auto found = programs.live.find(handle);
  return found == programs.live.end() ? kInvalidProgram : action(*found->second);
}

template <class T>
Result give(T* to, const T* from, size_t count) {
  if (to == nullptr) return kInvalidInput;
  std::copy_n(from, count, to);
  return kSuccess;
}

template <class T>
Result give(T* to, T value) {
  return give(to, &value, 1);
}

Result compile_program(Program& program, std::span<const char* const> options) {
  CompileOptions settings{"emulation/cuda/prefix.h", {"-std=c++17"}, {PTX_LIBRARY}};
  int architecture = 0;
  for (const std::string_view option : options) {
    const auto named = std::find_if(kArchitectures.begin(), kArchitectures.end(), [&](int known) {
      return option == fmt::format("--gpu-architecture=sm_{}", known);
    });
    if (named != kArchitectures.end()) {
      architecture = *named;
    } else if (option == "--gpu-architecture=sm_90a") {
      architecture = 90;
      settings.flags.emplace_back("-D__CUDA_ARCH_FEAT_SM90_ALL=1");
    } else if (option == "--std=c++14" || option == "--std=c++17") {
      settings.flags.emplace_back(option.substr(1));
    } else if (!option.starts_with("--diag-suppress=")) {
      program.log = fmt::format("nvrtc: error: unrecognized option {}", option);
      return kInvalidOption;
    }
  }
  if (architecture == 0) return kSuccess;  // only PTX is made, so the cubin is empty
  settings.flags.push_back(fmt::format("-D__CUDA_ARCH__={}0", architecture));
  try {
    program.cubin =
        compile(rewrite_kernel_syntax(rewrite_inline_ptx(program.source)) +
                    fmt::format("\nextern \"C\" const int cubin_architecture = {};\n", architecture),
                settings);
    return kSuccess;
  } catch (const Error& error) {
    program.log = error.what();
    return kCompilation;
  }
}

}  // namespace

extern "C" {

int nvrtcVersion(int* major, int* minor) { return std::max(give(major, 13), give(minor, 0)); }
int nvrtcGetNumSupportedArchs(int* count) { return give(count, static_cast<int>(kArchitectures.size())); }
int nvrtcGetSupportedArchs(int* known) { return give(known, kArchitectures.data(), kArchitectures.size()); }

int nvrtcCreateProgram(void** handle, const char* source, const char* /*name*/, int header_count,
                       const char* const* /*headers*/, const char* const* /*header_names*/) {
  if (handle == nullptr) return kInvalidProgram;
  if (source == nullptr || header_count != 0) return kInvalidInput;
  const std::lock_guard lock(programs.mutex);
  auto program = std::make_unique<Program>(Program{.source = source});
  *handle = program.get();
  programs.live[*handle] = std::move(program);
  return kSuccess;
}

int nvrtcDestroyProgram(void** handle) {
  const std::lock_guard lock(programs.mutex);
  if (handle == nullptr || programs.live.erase(*handle) == 0) return kInvalidProgram;
  *handle = nullptr;
  return kSuccess;
}

int nvrtcCompileProgram(void* handle, int count, const char* const* options) {
  return with_program(handle, [&](Program& program) {
    return compile_program(program, {options, static_cast<size_t>(count)});
  });
}

int nvrtcGetCUBINSize(void* handle, size_t* size) {
  return with_program(handle, [&](Program& program) { return give(size, program.cubin.size()); });
}

int nvrtcGetCUBIN(void* handle, char* to) {
  return with_program(handle,
                      [&](Program& program) { return give(to, program.cubin.data(), program.cubin.size()); });
}

int nvrtcGetProgramLogSize(void* handle, size_t* size) {
  return with_program(handle, [&](Program& program) { return give(size, program.log.size() + 1); });
}

int nvrtcGetProgramLog(void* handle, char* to) {
  return with_program(
      handle, [&](Program& program) { return give(to, program.log.c_str(), program.log.size() + 1); });
}

}  // extern "C"

}  // namespace temper::emulator
