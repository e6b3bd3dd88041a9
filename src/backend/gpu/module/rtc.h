#pragma once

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
                      const std::string& source) const;
};

}  // namespace temper::gpu
