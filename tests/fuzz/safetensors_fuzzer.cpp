#include "formats/safetensors.h"
#include "fuzzer.h"

void temper::fuzz(std::string_view input) {
  for (const auto& [name, tensor] : read_safetensors(as_file(input))) {
    // AddressSanitizer does not know where a mapped file ends.
    const std::string_view bytes(static_cast<const char*>(tensor.data), tensor.bytes());
    TEMPER_ASSERT(input.find(bytes) != std::string_view::npos);
  }
}
