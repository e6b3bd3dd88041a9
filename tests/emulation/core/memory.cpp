#include "emulation/core/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <charconv>
#include <cstring>
#include <new>

#include "base/error.h"
#include "base/files.h"
#include "base/integers.h"

namespace temper::emulator {

GuardedBytes::GuardedBytes(size_t size) : size_(size) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  const size_t usable = round_up(size, page);
  mapped_ = usable + 2 * page;
  void* mapping = mmap(nullptr, mapped_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  mapping_ = static_cast<unsigned char*>(mapping);
  if (mprotect(mapping_ + page, usable, PROT_READ | PROT_WRITE) != 0) {
    munmap(mapping_, mapped_);
    throw std::bad_alloc();
  }
  data_ = mapping_ + page + usable - round_up(size, 16);
}

GuardedBytes::~GuardedBytes() { munmap(mapping_, mapped_); }

std::optional<size_t> bytes_in(const char* variable) {
  const auto text = environment(variable);
  if (!text) return std::nullopt;
  size_t bytes = 0;
  const char* end = text->data() + text->size();
  const auto result = std::from_chars(text->data(), end, bytes);
  if (result.ec != std::errc() || result.ptr != end)
    fail("{}: wanted a number of bytes, got '{}'", variable, *text);
  return bytes;
}

DeviceMemory::DeviceMemory() : capacity_(bytes_in("TEMPER_EMULATED_MEMORY").value_or(4 * kGiB)) {}

void* DeviceMemory::allocate(size_t bytes) {
  if (bytes > capacity_ - used_) return nullptr;
  std::unique_ptr<GuardedBytes> allocation;
  try {
    allocation = std::make_unique<GuardedBytes>(bytes);
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
  unsigned char* address = allocation->data();
  if (bytes < kGiB) std::memset(address, 0xff, bytes);  // the pages of a larger one stay untouched
  used_ += bytes;
  allocations_[address] = std::move(allocation);
  return address;
}

bool DeviceMemory::release(void* address) {
  const auto found = allocations_.find(static_cast<unsigned char*>(address));
  if (found == allocations_.end()) return false;
  used_ -= found->second->size();
  allocations_.erase(found);
  return true;
}

void DeviceMemory::release_all() {
  allocations_.clear();
  used_ = 0;
}

bool DeviceMemory::holds(const void* address, size_t bytes) const {
  const auto* first = static_cast<const unsigned char*>(address);
  for (const auto& [start, size] : mapped_) {
    if (first >= start && first + bytes <= start + size) return true;
  }
  auto found = allocations_.upper_bound(first);
  if (found == allocations_.begin()) return false;
  const GuardedBytes& allocation = *(--found)->second;
  const size_t offset = first - allocation.data();
  return offset <= allocation.size() && bytes <= allocation.size() - offset;
}

}  // namespace temper::emulator
