#include <cstdlib>

#include "backend/backend.h"
#include "base/error.h"
#include "base/log.h"

namespace temper {

std::shared_ptr<void> allocate_host_memory(int64_t bytes) {
  void* memory = std::calloc(bytes, 1);
  if (memory == nullptr)
    fail(ErrorCode::kOutOfMemory, "the host is out of memory: wanted {} more", format_bytes(bytes));
  return {memory, [](void* released) { std::free(released); }};
}

}  // namespace temper
