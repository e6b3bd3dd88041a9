#pragma once

#include <string>

#include "backend/gpu/compile/compiler.h"
#include "base/error.h"
#include "system/shared_library.h"

namespace temper::gpu {

// NVRTC, or hipRTC, which has the same calls under other names.
class RtcCompiler : public Compiler {
 public:
  struct Names {
    std::string prefix;  // of every function: "nvrtc"
    std::string binary;  // as in nvrtcGetCUBIN
  };

  RtcCompiler(SharedLibrary library, Names names) : library_(std::move(library)), names_(std::move(names)) {}

  std::string compile(const std::string& source) const override;

 protected:
  const SharedLibrary& library() const { return library_; }

  // `function` goes without the prefix.
  template <class... Args>
  void call(const std::string& function, Args... args) const {
    if (const int status = try_call(function, args...))
      fail("{}: {}{} gave error {}", library_.name(), names_.prefix, function, status);
  }

 private:
  template <class... Args>
  int try_call(const std::string& function, Args... args) const {
    int (*pointer)(Args...) = library_[(names_.prefix + function).c_str()];
    return pointer(args...);
  }

  SharedLibrary library_;
  Names names_;
};

}  // namespace temper::gpu
