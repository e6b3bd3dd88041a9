#include <memory>
#include <string>

#include "formats/pytorch/pytorch.h"
#include "fuzzer.h"

// The input is a whole archive, so this covers the zip reader too. Its checksums are not verified, which lets
// changes reach the pickle inside.
void temper::fuzz(std::string_view input) {
  for (const auto& [name, tensor] : parse_pytorch(input, std::make_shared<int>())) {
    const std::string copy(static_cast<const char*>(tensor.data),
                           tensor.bytes());  // for AddressSanitizer to see
    TEMPER_ASSERT(std::ssize(copy) == tensor.bytes());
  }
}
