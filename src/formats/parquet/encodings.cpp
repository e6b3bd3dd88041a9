#include "formats/parquet/encodings.h"

#include <algorithm>
#include <cstring>
#include <string>
#include <utility>

namespace temper::parquet {
namespace {

// Number `index` of those packed `bits` (0 to 64) at a time, from the lowest bit up.
uint64_t unpack(std::string_view bytes, uint64_t index, int bits) {
  if (bits == 0) return 0;
  const uint64_t first = index * bits, end = (first + bits + 7) / 8;
  if (end > bytes.size()) fail("damaged: a page ends before its last value");
  __uint128_t word = 0;
  std::memcpy(&word, bytes.data() + first / 8, end - first / 8);
  return static_cast<uint64_t>(word >> (first % 8)) & (~uint64_t{0} >> (64 - bits));
}

// DELTA_BINARY_PACKED: a first value, then blocks of differences. A block holds its least difference, a bit
// width for each of its miniblocks, and those miniblocks. Sums wrap around.
class DeltaDecoder {
 public:
  explicit DeltaDecoder(std::string_view bytes) : in_(bytes) {
    const uint64_t block = in_.varint();
    miniblocks_ = in_.varint();
    if (block == 0 || block > INT32_MAX || miniblocks_ == 0 || miniblocks_ > block ||
        block % (8 * miniblocks_) != 0) {
      fail("damaged: a block of {} differences cannot have {} miniblocks", block, miniblocks_);
    }
    done_ = per_miniblock_ = block / miniblocks_;
    left_ = in_.varint();
    value_ = in_.zigzag();
  }

  uint64_t next() {
    if (left_ == 0) fail("damaged: a page ends before its last value");
    --left_;
    if (std::exchange(at_first_, false)) return value_;
    if (done_ == per_miniblock_) start_miniblock();
    return value_ += least_ + unpack(packed_, done_++, bits_);
  }

  // What follows the numbers, of which none has been read yet.
  std::string_view bytes_after() const {
    DeltaDecoder scout = *this;
    for (uint64_t left = left_; left > 1; left -= std::min(left, per_miniblock_)) scout.start_miniblock();
    return scout.in_.rest();
  }

 private:
  void start_miniblock() {
    if (widths_.rest().empty()) {
      least_ = in_.zigzag();
      widths_ = Cursor(in_.take(miniblocks_));
    }
    bits_ = widths_.byte();
    if (bits_ > 64) fail("damaged: expected differences of at most 64 bits, found {}", bits_);
    packed_ = in_.take_up_to(per_miniblock_ / 8 * bits_);
    done_ = 0;
  }

  Cursor in_, widths_;
  uint64_t miniblocks_ = 0, per_miniblock_ = 0, left_ = 0, value_ = 0, least_ = 0, done_ = 0;
  bool at_first_ = true;
  int bits_ = 0;
  std::string_view packed_;
};

std::string_view boolean_byte(uint64_t bit) { return {bit != 0 ? "\1" : "\0", 1}; }

ValueDecoder plain_values(std::string_view bytes, const Field& field) {
  if (field.physical == Physical::kBoolean) {
    return [bytes, index = uint64_t{0}]() mutable { return boolean_byte(unpack(bytes, index++, 1)); };
  }
  return [in = Cursor(bytes), width = field.width]() mutable {
    return width > 0 ? in.take(width) : in.take_sized();
  };
}

ValueDecoder dictionary_values(std::string_view bytes, const Dictionary& dictionary) {
  Cursor in(bytes);
  const int bits = in.byte();
  return [indices = RunDecoder(in.rest(), bits), &dictionary]() mutable {
    return dictionary.at(indices.next());
  };
}

ValueDecoder run_booleans(std::string_view bytes) {
  return [runs = RunDecoder(Cursor(bytes).take_sized(), 1)]() mutable { return boolean_byte(runs.next()); };
}

ValueDecoder delta_integers(std::string_view bytes, size_t width) {
  return [numbers = DeltaDecoder(bytes), value = uint64_t{0}, width]() mutable {
    value = numbers.next();
    return std::string_view(reinterpret_cast<const char*>(&value), width);
  };
}

// All the lengths, then all the bytes.
ValueDecoder delta_lengths(std::string_view bytes) {
  DeltaDecoder lengths(bytes);
  return [lengths, in = Cursor(lengths.bytes_after())]() mutable {
    return in.take(static_cast<uint32_t>(lengths.next()));
  };
}

// How much of the value before it each value starts with, then the remainders.
ValueDecoder delta_bytes(std::string_view bytes, size_t width) {
  DeltaDecoder prefixes(bytes);
  return
      [prefixes, suffixes = delta_lengths(prefixes.bytes_after()), value = std::string(), width]() mutable {
        const size_t prefix = static_cast<uint32_t>(prefixes.next());
        if (prefix > value.size())
          fail("damaged: a value repeats {} bytes of one of {}", prefix, value.size());
        value.resize(prefix);
        value += suffixes();
        if (width > 0 && value.size() != width) {
          fail("damaged: expected a value of {} bytes, found {}", width, value.size());
        }
        return std::string_view(value);
      };
}

// Every value's first byte, then every value's second, and so on.
ValueDecoder split_values(std::string_view bytes, size_t width) {
  if (bytes.size() % width != 0) fail("damaged: a page of {} bytes holds values of {}", bytes.size(), width);
  return [bytes, count = bytes.size() / width, index = size_t{0}, value = std::string(width, 0)]() mutable {
    if (index == count) fail("damaged: a page ends before its last value");
    for (size_t i = 0; i < value.size(); ++i) value[i] = bytes[i * count + index];
    ++index;
    return std::string_view(value);
  };
}

}  // namespace

RunDecoder::RunDecoder(std::string_view bytes, int bits) : in_(bytes), bits_(bits) {
  if (bits > 32) fail("damaged: expected indices of at most 32 bits, found {}", bits);
}

uint32_t RunDecoder::next() {
  while (done_ == count_) {
    const uint64_t head = in_.varint();
    if (head > UINT32_MAX) fail("damaged: a run of {} values", head >> 1);
    is_packed_ = (head & 1) != 0;
    done_ = 0;
    count_ = is_packed_ ? (head >> 1) * 8 : head >> 1;
    if (is_packed_) {
      packed_ = in_.take_up_to(count_ / 8 * bits_);  // some writers leave out the last run's padding
    } else {
      const int size = (bits_ + 7) / 8;
      repeated_ = unpack(in_.take(size), 0, 8 * size);
    }
  }
  const uint64_t index = done_++;
  return is_packed_ ? unpack(packed_, index, bits_) : repeated_;
}

Dictionary::Dictionary(std::string_view page, int64_t count, const Field& field)
    : page_(page), count_(count), width_(field.width) {
  if (field.physical == Physical::kBoolean) fail("a dictionary of booleans is not supported");
  if (count > std::ssize(page) / (width_ > 0 ? width_ : 4)) {
    fail("damaged: a dictionary of {} values in {} bytes", count, page.size());
  }
  if (width_ > 0) return;
  offsets_.reserve(count);
  for (Cursor in(page); std::ssize(offsets_) < count; in.take_sized()) {
    offsets_.push_back(page.size() - in.rest().size());
  }
}

std::string_view Dictionary::at(uint32_t index) const {
  if (index >= count_) fail("damaged: index {} in a dictionary of {} values", index, count_);
  return width_ > 0 ? page_.substr(index * width_, width_)
                    : Cursor(page_.substr(offsets_[index])).take_sized();
}

ValueDecoder value_decoder(Encoding encoding, std::string_view bytes, const Field& field,
                           const Dictionary& dictionary) {
  using enum Encoding;
  const Physical type = field.physical;
  const bool is_integer = type == Physical::kInt32 || type == Physical::kInt64;
  const bool is_bytes = type == Physical::kBytes || type == Physical::kFixedBytes;
  if (encoding == kPlain) return plain_values(bytes, field);
  if (encoding == kPlainDictionary || encoding == kRleDictionary) return dictionary_values(bytes, dictionary);
  if (encoding == kRle && type == Physical::kBoolean) return run_booleans(bytes);
  if (encoding == kDeltaIntegers && is_integer) return delta_integers(bytes, field.width);
  if (encoding == kDeltaLengths && type == Physical::kBytes) return delta_lengths(bytes);
  if (encoding == kDeltaBytes && is_bytes) return delta_bytes(bytes, field.width);
  if (encoding == kByteStreamSplit && field.width > 0 && type != Physical::kBoolean) {
    return split_values(bytes, field.width);
  }
  fail("the encoding {} is not supported for this column's type", name_of(encoding));
}

}  // namespace temper::parquet
