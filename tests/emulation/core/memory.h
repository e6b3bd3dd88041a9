#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <optional>

namespace temper::emulator {

// Bytes between two pages that fault when touched. They start on a multiple of 16 and end within 15 bytes of
// the second page.
class GuardedBytes {
 public:
  explicit GuardedBytes(size_t size);  // throws std::bad_alloc
  ~GuardedBytes();
  GuardedBytes(const GuardedBytes&) = delete;
  GuardedBytes& operator=(const GuardedBytes&) = delete;

  unsigned char* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  unsigned char* mapping_;
  size_t mapped_;
  unsigned char* data_;
  size_t size_;
};

// The count of bytes in an environment variable, if it is set.
std::optional<size_t> bytes_in(const char* variable);

// A device's allocations. It has 4 GiB, or as many bytes as $TEMPER_EMULATED_MEMORY says. The caller locks.
class DeviceMemory {
 public:
  DeviceMemory();

  void* allocate(size_t bytes);  // filled with NaN; null if there is no room
  bool release(void* address);   // false unless a live allocation starts there
  void release_all();
  // The host's memory, for kernels to use as an allocation that takes no room.
  void map(const void* address, size_t bytes) { mapped_[static_cast<const unsigned char*>(address)] = bytes; }
  void unmap(const void* address) { mapped_.erase(static_cast<const unsigned char*>(address)); }
  bool holds(const void* address, size_t bytes) const;  // within one live allocation

  size_t capacity() const { return capacity_; }
  size_t used() const { return used_; }
  size_t count() const { return allocations_.size(); }

 private:
  size_t capacity_;
  size_t used_ = 0;
  std::map<const unsigned char*, std::unique_ptr<GuardedBytes>> allocations_;
  std::map<const unsigned char*, size_t> mapped_;
};

}  // namespace temper::emulator
