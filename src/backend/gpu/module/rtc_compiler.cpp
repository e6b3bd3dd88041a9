#include "backend/gpu/module/rtc_compiler.h"

#include <algorithm>

namespace temper::gpu {

std::string RtcCompiler::compile(const std::string& source) const {
  const char* const* no_headers = nullptr;
  void* program = nullptr;
  call("CreateProgram", &program, source.c_str(), "kernel.cu", 0, no_headers, no_headers);
  const std::vector<std::string> texts = options();
  std::vector<const char*> flags(texts.size());
  std::transform(texts.begin(), texts.end(), flags.begin(),
                 [](const std::string& text) { return text.c_str(); });
  const bool compiled =
      try_call("CompileProgram", program, static_cast<int>(flags.size()), flags.data()) == 0;

  const std::string getter = "Get" + (compiled ? names_.binary : "ProgramLog");
  size_t size = 0;
  call(getter + "Size", program, &size);
  std::string bytes(size, '\0');
  call(getter, program, bytes.data());
  call("DestroyProgram", &program);
  if (!compiled) fail("{}: {}", name(), bytes.c_str());
  return bytes;
}

}  // namespace temper::gpu
