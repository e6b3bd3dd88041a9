#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "base/error.h"
#include "system/shared_library.h"

namespace temper::gpu {

// NVRTC, or hipRTC, which has the same calls under other names.
struct Rtc {
  SharedLibrary library;
  std::string prefix;  // of every function: "nvrtc"
  std::string binary;  // as in nvrtcGetCUBIN

  // `function` goes without the prefix.
  template <class... Args>
  int try_call(const std::string& function, Args... args) const {
    int (*pointer)(Args...) = library[(prefix + function).c_str()];
    return pointer(args...);
  }

  template <class... Args>
  void call(const std::string& function, Args... args) const {
    if (const int status = try_call(function, args...))
      fail("{}: {}{} gave error {}", library.name(), prefix, function, status);
  }

  // Does the work of the Compiler that has this name and these options.
  std::string compile(const std::string& name, const std::vector<std::string>& options,
                      const std::string& source) const {
    const char* const* no_headers = nullptr;
    void* program = nullptr;
    call("CreateProgram", &program, source.c_str(), "kernel.cu", 0, no_headers, no_headers);
    std::vector<const char*> flags(options.size());
    std::ranges::transform(options, flags.begin(), [](const std::string& text) { return text.c_str(); });
    const bool compiled =
        try_call("CompileProgram", program, static_cast<int>(flags.size()), flags.data()) == 0;

    const std::string getter = "Get" + (compiled ? binary : "ProgramLog");
    size_t size = 0;
    call(getter + "Size", program, &size);
    std::string bytes(size, '\0');
    call(getter, program, bytes.data());
    call("DestroyProgram", &program);
    if (!compiled) fail("{}: {}", name, bytes.c_str());
    return bytes;
  }
};

}  // namespace temper::gpu
