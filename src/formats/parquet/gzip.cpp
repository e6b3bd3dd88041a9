#include "formats/parquet/gzip.h"

#include <array>
#include <vector>

#include "formats/parquet/cursor.h"

namespace temper::parquet {
namespace {

constexpr int kMaxCodeBits = 15;

// A canonical Huffman code: the codes of one length are consecutive, in the order of their symbols.
struct HuffmanCode {
  explicit HuffmanCode(std::span<const uint8_t> lengths) {
    for (const uint8_t length : lengths) ++counts[length];
    std::array<int, kMaxCodeBits + 1> next{};
    for (int length = 1; length < kMaxCodeBits; ++length) next[length + 1] = next[length] + counts[length];
    for (size_t symbol = 0; symbol < lengths.size(); ++symbol) {
      if (lengths[symbol] > 0) symbols[next[lengths[symbol]]++] = symbol;
    }
  }

  std::array<int, kMaxCodeBits + 1> counts{};  // by length
  std::array<uint16_t, 288> symbols{};         // by code
};

// One DEFLATE stream. It leaves `in` at the byte after its last bit.
class Inflater {
 public:
  Inflater(Cursor& in, std::span<char> to) : in_(in), to_(to) {}

  size_t run() {
    for (bool is_last = false; !is_last;) {
      is_last = bits(1) != 0;
      const unsigned type = bits(2);
      require(type != 3);
      if (type == 0) stored_block();
      if (type == 1) fixed_block();
      if (type == 2) dynamic_block();
    }
    return size_;
  }

 private:
  static void require(bool condition) {
    if (!condition) fail("damaged: a page is not gzip data of its stated size");
  }

  unsigned bits(unsigned count) {
    for (; held_ < count; held_ += 8) buffer_ |= unsigned{in_.byte()} << held_;
    const unsigned value = buffer_ & ((1U << count) - 1);
    buffer_ >>= count;
    held_ -= count;
    return value;
  }

  unsigned symbol(const HuffmanCode& code) {
    unsigned rank = 0, shorter = 0;  // among the codes of this length; how many codes are shorter
    for (int length = 1;; ++length) {
      require(length <= kMaxCodeBits);
      rank = 2 * rank + bits(1);
      const unsigned count = code.counts[length];
      if (rank < count) return code.symbols[shorter + rank];
      rank -= count;
      shorter += count;
    }
  }

  char* extend(size_t count) {
    require(count <= to_.size() - size_);
    size_ += count;
    return to_.data() + size_ - count;
  }

  void stored_block() {
    bits(held_);
    const unsigned length = bits(16);
    require(bits(16) == (length ^ 0xffffU));
    in_.take(length).copy(extend(length), length);
  }

  void fixed_block() {
    static const HuffmanCode literals = [] {
      std::vector<uint8_t> lengths(144, 8);
      lengths.resize(256, 9);
      lengths.resize(280, 7);
      lengths.resize(288, 8);
      return HuffmanCode(lengths);
    }();
    static const HuffmanCode distances(std::vector<uint8_t>(30, 5));
    coded_block(literals, distances);
  }

  // The block begins with its two codes' lengths, which are themselves coded.
  void dynamic_block() {
    constexpr std::array kOrder = {16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15};
    const size_t literals = bits(5) + 257, distances = bits(5) + 1, listed = bits(4) + 4;
    std::array<uint8_t, kOrder.size()> length_lengths{};
    for (size_t i = 0; i < listed; ++i) length_lengths[kOrder[i]] = bits(3);
    const HuffmanCode length_code(length_lengths);
    std::vector<uint8_t> lengths;
    while (lengths.size() < literals + distances) {
      const unsigned next = symbol(length_code);
      require(next != 16 || !lengths.empty());
      const uint8_t length = next < 16 ? next : next == 16 ? lengths.back() : 0;
      const size_t count = next < 16 ? 1 : next == 16 ? 3 + bits(2) : next == 17 ? 3 + bits(3) : 11 + bits(7);
      lengths.insert(lengths.end(), count, length);
    }
    require(lengths.size() == literals + distances);
    coded_block(HuffmanCode(std::span(lengths).first(literals)),
                HuffmanCode(std::span(lengths).last(distances)));
  }

  // Lengths and distances are stored like floating-point numbers: `group` symbols for each count of extra
  // bits.
  unsigned magnitude(unsigned symbol, unsigned group) {
    if (symbol < group) return symbol;
    const unsigned extra = symbol / group - 1;
    return ((group + symbol % group) << extra) + bits(extra);
  }

  void coded_block(const HuffmanCode& literals, const HuffmanCode& distances) {
    constexpr unsigned kEnd = 256, kLongest = 285;
    for (unsigned next = symbol(literals); next != kEnd; next = symbol(literals)) {
      if (next < kEnd) {
        *extend(1) = static_cast<char>(next);
        continue;
      }
      require(next <= kLongest);
      const size_t length = next == kLongest ? 258 : 3 + magnitude(next - kEnd - 1, 4);
      const size_t distance = 1 + magnitude(symbol(distances), 2);
      require(distance <= size_);
      char* to = extend(length);
      for (size_t i = 0; i < length; ++i) to[i] = *(to + i - distance);  // the two may overlap
    }
  }

  Cursor& in_;
  std::span<char> to_;
  size_t size_ = 0;
  unsigned buffer_ = 0, held_ = 0;
};

void pass_gzip_header(Cursor& in) {
  constexpr unsigned kHeaderChecksum = 2, kExtra = 4, kName = 8, kComment = 16;
  if (in.take(3) != "\x1f\x8b\x08") fail("damaged: a page does not begin as gzip data does");
  const unsigned flags = in.byte();
  in.take(6);
  if ((flags & kExtra) != 0) in.take(in.number<uint16_t>());
  for (const unsigned text : {kName, kComment}) {
    while ((flags & text) != 0 && in.byte() != 0) {
    }
  }
  if ((flags & kHeaderChecksum) != 0) in.take(2);
}

}  // namespace

uint32_t crc32(std::string_view bytes) {
  static constexpr auto kTable = [] {
    std::array<uint32_t, 256> table{};
    for (uint32_t i = 0; i < table.size(); ++i) {
      table[i] = i;
      for (int bit = 0; bit < 8; ++bit) table[i] = (table[i] >> 1) ^ ((table[i] & 1) * 0xedb88320U);
    }
    return table;
  }();
  uint32_t sum = ~0U;
  for (const char byte : bytes) sum = (sum >> 8) ^ kTable[(sum ^ static_cast<uint8_t>(byte)) & 0xffU];
  return ~sum;
}

size_t gunzip(std::string_view from, std::span<char> to) {
  size_t filled = 0;
  for (Cursor in(from); !in.rest().empty();) {
    pass_gzip_header(in);
    const size_t size = Inflater(in, to.subspan(filled)).run();
    if (in.number<uint32_t>() != crc32({to.data() + filled, size}) || in.number<uint32_t>() != size) {
      fail("damaged: a page's gzip data does not match its checksum");
    }
    filled += size;
  }
  return filled;
}

}  // namespace temper::parquet
