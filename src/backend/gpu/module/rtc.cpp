#include "backend/gpu/module/rtc.h"

#include <algorithm>

namespace temper::gpu {

std::string Rtc::compile(const std::string& name, const std::vector<std::string>& options,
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

}  // namespace temper::gpu
