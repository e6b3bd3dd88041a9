#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace temper {

struct ByteRange {  // [begin, end)
  uint32_t begin = 0;
  uint32_t end = 0;

  ByteRange() = default;
  ByteRange(size_t begin, size_t end) : begin(begin), end(end) {}
  uint32_t size() const { return end - begin; }
  bool operator==(const ByteRange&) const = default;
};

// UTF-8 on its way through the tokenizer. Each byte remembers the characters of the input that it came from.
class TrackedText {
 public:
  // An empty text that will stand for the part `source` of the input.
  explicit TrackedText(ByteRange source) : source_(source) {}
  TrackedText empty_like() const { return TrackedText(source_); }
  ByteRange source() const { return source_; }

  std::string_view bytes() const { return bytes_; }
  std::string_view bytes(ByteRange part) const { return bytes().substr(part.begin, part.size()); }
  size_t size() const { return bytes_.size(); }
  ByteRange whole() const { return {0, size()}; }
  ByteRange origin(size_t at) const { return origins_[at]; }
  ByteRange origin(ByteRange part) const { return {origins_[part.begin].begin, origins_[part.end - 1].end}; }

  void append(std::string_view bytes, ByteRange origin) {
    append_bytes(bytes);
    for (size_t i = 0; i < bytes.size(); ++i) origins_.push_back(origin);
  }

  void append(const TrackedText& other, ByteRange part) {
    append_bytes(other.bytes(part));
    origins_.insert(origins_.end(), other.origins_.begin() + part.begin, other.origins_.begin() + part.end);
  }

  TrackedText slice(ByteRange part) const {
    TrackedText result = empty_like();
    result.append(*this, part);
    return result;
  }

 private:
  void append_bytes(std::string_view bytes) {
    // Rules that feed one another could fill the memory. NFKC makes a text up to 11 times as long, and the
    // byte alphabet doubles that.
    const size_t limit = size_t{32} * source_.size() + 1024;
    if (size() + bytes.size() > limit) fail("the tokenizer's rules make the text grow past {} bytes", limit);
    bytes_ += bytes;
  }

  std::string bytes_;
  std::vector<ByteRange> origins_;
  ByteRange source_;
};

}  // namespace temper
