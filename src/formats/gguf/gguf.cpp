#include "formats/gguf/gguf.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <type_traits>
#include <utility>

#include "base/byte_reader.h"
#include "base/error.h"
#include "base/quote.h"
#include "formats/gguf/gguf_types.h"

namespace temper {
namespace {

// In memory, metadata takes at most four times its bytes in the file. Gemma 3's header is 6 MiB.
constexpr int64_t kMaxGgufHeader = 64 * kMiB;
constexpr uint64_t kMaxGgufEntries = 65536;  // keys, and tensors in a part
constexpr uint64_t kMaxGgufName = 1024;
constexpr uint32_t kMaxGgufRank = 4;
constexpr int64_t kMaxGgufValues = int64_t{1} << 48;  // in a tensor

// ggml's names by id, for messages. The gaps are types that ggml withdrew.
constexpr std::array kTensorTypeNames{
    "F32",   "F16",    "Q4_0",  "Q4_1", "",     "",        "Q5_0",   "Q5_1",    "Q8_0",  "Q8_1",   "Q2_K",
    "Q3_K",  "Q4_K",   "Q5_K",  "Q6_K", "Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S",
    "IQ2_S", "IQ4_XS", "I8",    "I16",  "I32",  "I64",     "F64",    "IQ1_M",   "BF16",  "",       "",
    "",      "TQ1_0",  "TQ2_0", "",     "",     "",        "MXFP4",  "NVFP4",   "Q1_0"};

// Calls action(T()), where T is the C++ type that a value of `type` is read as.
template <class Action>
GgufValue with_value_type(GgufValueType type, Action action) {
  using enum GgufValueType;
  // clang-format off
  switch (type) {
    // NOLINTNEXTLINE(bugprone-branch-clone): the types differ
    case kU8: case kBool: return action(uint8_t());
    case kI8: return action(int8_t());
    case kU16: return action(uint16_t());
    case kI16: return action(int16_t());
    case kU32: return action(uint32_t());
    case kI32: return action(int32_t());
    case kU64: return action(uint64_t());
    case kI64: return action(int64_t());
    case kF32: return action(float());
    case kF64: return action(double());
    case kString: return action(std::string());
    case kArray: fail("expected an array of numbers or strings, found an array of arrays");
  }
  // clang-format on
  fail("expected a value type from 0 to 12, found {}", static_cast<uint32_t>(type));
}

template <class T>
auto read_item(ByteReader& in) {
  if constexpr (std::is_same_v<T, std::string>) {
    return std::string(in.take(in.number<uint64_t>()));
  } else if constexpr (std::is_floating_point_v<T>) {
    return static_cast<float>(in.number<T>());
  } else {
    return in.number<T>();
  }
}

template <class T>
GgufValue read_scalar(ByteReader& in) {
  auto item = read_item<T>(in);
  if constexpr (!std::is_integral_v<T>) {
    return item;
  } else if constexpr (std::is_unsigned_v<T> && sizeof(T) <= 4) {
    return uint32_t{item};
  } else {
    return std::in_range<int64_t>(item) ? GgufValue(static_cast<int64_t>(item)) : GgufValue();
  }
}

template <class T>
GgufValue read_array(ByteReader& in) {
  const auto count = in.number<uint64_t>();
  if (!in.has_room(count, std::min<size_t>(sizeof(T), 8)))
    fail("the header is cut short or damaged: wanted {} values, found {} bytes", count, in.rest().size());
  std::vector<std::conditional_t<std::is_integral_v<T>, int32_t, decltype(read_item<T>(in))>> items;
  items.reserve(count);
  bool fits = true;
  for (uint64_t i = 0; i < count; ++i) {
    auto item = read_item<T>(in);
    if constexpr (std::is_integral_v<T>) fits = fits && std::in_range<int32_t>(item);
    items.push_back(std::move(item));
  }
  return fits ? GgufValue(std::move(items)) : GgufValue();
}

GgufValue read_value(ByteReader& in) {
  const auto type = in.number<GgufValueType>();
  if (type == GgufValueType::kBool) return in.number<uint8_t>() != 0;
  if (type != GgufValueType::kArray)
    return with_value_type(type, [&]<class T>(const T&) { return read_scalar<T>(in); });
  return with_value_type(in.number<GgufValueType>(), [&]<class T>(const T&) { return read_array<T>(in); });
}

std::string read_name(ByteReader& in) {
  const auto length = in.number<uint64_t>();
  if (length > kMaxGgufName)
    fail("expected a name of at most {} bytes, found a length of {}", kMaxGgufName, length);
  return std::string(in.take(length));
}

uint64_t read_count(ByteReader& in, const char* of) {
  const auto count = in.number<uint64_t>();
  if (count > kMaxGgufEntries)
    fail("expected at most {} {}, found a count of {}", kMaxGgufEntries, of, count);
  return count;
}

std::string ggml_type_name(uint32_t id) {
  const std::string name = id < kTensorTypeNames.size() ? kTensorTypeNames.at(id) : "";
  return name.empty() ? fmt::format("type {}", id) : name;
}

DType tensor_type(uint32_t id) {
  std::vector<std::string> known;
  for (const TypeTraits& row : kTypeTraits) {
    if (row.gguf_id == id) return row.type;
    if (row.gguf_id) known.push_back(ggml_type_name(*row.gguf_id));
  }
  fail("expected the type {}, found {}; files named Q4_K_M, Q5_K_M, Q6_K or Q8_0 usually have only those",
       either(known), ggml_type_name(id));
}

std::vector<int64_t> read_gguf_shape(ByteReader& in) {
  const auto rank = in.number<uint32_t>();
  if (rank > kMaxGgufRank) fail("expected at most {} dimensions, found {}", kMaxGgufRank, rank);
  std::vector<int64_t> shape(rank);
  int64_t room = kMaxGgufValues;
  for (uint32_t i = rank; i-- > 0;) {
    const auto extent = in.number<int64_t>();
    if (extent < 1 || extent > room) fail("expected from 1 to 2^48 values, found an extent of {}", extent);
    room /= extent;
    shape[i] = extent;
  }
  return shape;
}

// A tensor's type and shape.
HostTensor read_layout(ByteReader& in) {
  HostTensor tensor{.shape = read_gguf_shape(in)};
  tensor.type = tensor_type(in.number<uint32_t>());
  if (is_quantized(tensor.type) &&
      (tensor.shape.size() < 2 || tensor.shape.back() % block_of(tensor.type).values != 0)) {
    fail("expected {} to be a matrix whose rows are blocks of {}, found the shape {}", name_of(tensor.type),
         block_of(tensor.type).values, tensor.shape);
  }
  return tensor;
}

// One file's header, parsed from `start`, which may hold only the file's first bytes.
class GgufHeader {
 public:
  GgufHeader(std::string_view start, int64_t file_size)
      : room_(std::min(std::ssize(start), ptrdiff_t{kMaxGgufHeader})),
        file_size_(file_size),
        in_(start.substr(0, room_), "the header (of at most 64 MiB)") {}

  // Whether an Error may be only for want of more of the file.
  bool is_unfinished() const { return in_.ran_out() && room_ < std::min(file_size_, kMaxGgufHeader); }

  void read_metadata() {
    refuse_lfs_pointer(in_.rest());
    if (!in_.rest().starts_with(kGgufMagic))
      fail("not a GGUF file: expected it to begin with {:?}, found {:?}", kGgufMagic,
           in_.rest().substr(0, 4));
    in_.take(kGgufMagic.size());
    const auto version = in_.number<uint32_t>();
    if (version == 2U << 24 || version == 3U << 24)
      fail("expected a little-endian file, found a big-endian one");
    if (version != 2 && version != 3) fail("expected GGUF version 2 or 3, found {}", version);
    tensor_count_ = read_count(in_, "tensors");
    for (uint64_t left = read_count(in_, "keys"); left > 0; --left) {
      const std::string key = read_name(in_);
      GgufValue value = naming(fmt::format("{:?}", key), [&] { return read_value(in_); });
      if (!metadata.values.emplace(key, std::move(value)).second) fail("the key {:?} is listed twice", key);
    }
  }

  // Follows read_metadata(). Without a mapping, the tensors get no data.
  void read_tensors(TensorMap& to, const std::shared_ptr<const MappedFile>& mapping) {
    std::vector<std::pair<uint64_t, std::string>> places;
    for (uint64_t i = 0; i < tensor_count_; ++i) {
      const std::string name = read_name(in_);
      HostTensor tensor = naming(fmt::format("tensor {:?}", name), [&] { return read_layout(in_); });
      if (!to.emplace(name, std::move(tensor)).second) fail("tensor {:?} is listed twice", name);
      places.emplace_back(in_.number<uint64_t>(), name);
    }
    const int64_t alignment = metadata.whole_number(kGgufAlignmentKey).value_or(kGgufAlignment);
    if (alignment > kGiB || alignment < 1 || !std::has_single_bit(static_cast<uint64_t>(alignment)))
      fail("expected {} to be a power of two, found {}", kGgufAlignmentKey, alignment);

    // Each tensor starts at the first aligned place after the one before it.
    const int64_t start = round_up(room_ - std::ssize(in_.rest()), alignment);
    std::ranges::sort(places);
    int64_t next = 0;
    for (const auto& [offset, name] : places) {
      if (std::cmp_not_equal(offset, next))
        fail("tensor {:?}: expected it at offset {}, found {}", name, next, offset);
      HostTensor& tensor = to.at(name);
      if (start + next + tensor.bytes() > file_size_) {
        fail("truncated: wanted {} bytes to hold tensor {:?}, found {}; download or copy it again",
             start + next + tensor.bytes(), name, file_size_);
      }
      if (mapping) tensor.data = mapping->bytes().data() + start + next;
      tensor.owner = mapping;
      next += round_up(tensor.bytes(), alignment);
    }
  }

  // In place of read_tensors(): the tensors get only their shapes, so their types may be any.
  void read_shapes(TensorMap& to) {
    for (uint64_t i = 0; i < tensor_count_; ++i) {
      const std::string name = read_name(in_);
      to[name].shape = read_gguf_shape(in_);
      in_.take(sizeof(uint32_t) + sizeof(uint64_t));  // its type and offset
    }
  }

  GgufMetadata metadata;

 private:
  int64_t room_;  // bytes that the header may take
  int64_t file_size_;
  ByteReader in_;
  uint64_t tensor_count_ = 0;
};

// One file, whose metadata is read on opening.
struct GgufPart {
  explicit GgufPart(const Path& file)
      : mapping(map_weights(file)), header(mapping->bytes(), std::ssize(mapping->bytes())) {
    naming(file.string(), [&] { header.read_metadata(); });
  }

  std::shared_ptr<const MappedFile> mapping;
  GgufHeader header;
};

// A part that was renamed, or comes from another split, would leave the model without some tensors.
void require_part(const Path& file, const GgufMetadata& metadata, int64_t index, int64_t count) {
  naming(file.string(), [&] {
    const int64_t found = metadata.whole_number("split.no").value_or(0);
    const int64_t found_count = std::max<int64_t>(metadata.whole_number("split.count").value_or(1), 1);
    if (found == index && found_count == count) return;
    fail(
        "expected part {} of {}, as its name says, found part {} of {}; parts are named "
        "NAME-00001-of-00003.gguf",
        index + 1, count, static_cast<uint64_t>(found) + 1, found_count);
  });
}

}  // namespace

std::optional<int64_t> GgufMetadata::whole_number(const std::string& key) const {
  const auto entry = values.find(key);
  if (entry == values.end()) return std::nullopt;
  if (const auto* small = std::get_if<uint32_t>(&entry->second)) return *small;
  return at<int64_t>(key);
}

void GgufMetadata::refuse(const std::string& key, const GgufValue& wanted) const {
  constexpr std::array<const char*, std::variant_size_v<GgufValue>> kKinds{"a number too large to use",
                                                                           "true or false",
                                                                           "a whole number",
                                                                           "a whole number",
                                                                           "a real number",
                                                                           "a string",
                                                                           "a list of whole numbers",
                                                                           "a list of real numbers",
                                                                           "a list of strings"};
  const auto entry = values.find(key);
  fail("expected {:?} to be {}, found {}", key, kKinds.at(wanted.index()),
       entry == values.end() ? "no such key" : kKinds.at(entry->second.index()));
}

GgufFile read_gguf(const Path& file) {
  const std::vector<Path> parts = gguf_parts(file);
  GgufFile result;
  for (int64_t i = 0; i < std::ssize(parts); ++i) {
    GgufPart part(parts[i]);
    require_part(parts[i], part.header.metadata, i, std::ssize(parts));
    naming(parts[i].string(), [&] { part.header.read_tensors(result.tensors, part.mapping); });
    if (i == 0) result.metadata = std::move(part.header.metadata);
  }
  naming(file.string(), [&] {
    const std::optional<int64_t> wanted = result.metadata.whole_number("split.tensors.count");
    if (parts.size() > 1 && wanted && *wanted != std::ssize(result.tensors))
      fail("expected {} tensors in its {} parts, found {}", *wanted, parts.size(), result.tensors.size());
    mend_ollama_gguf(result);
  });
  return result;
}

GgufMetadata read_gguf_metadata(const Path& file) {
  GgufPart part(gguf_parts(file).front());
  GgufFile result{std::move(part.header.metadata), {}};
  naming(file.string(), [&] {
    if (is_gemma3(result.metadata)) part.header.read_shapes(result.tensors);
    mend_ollama_gguf(result);
  });
  return std::move(result.metadata);
}

bool check_gguf_header(const std::string& name, std::string_view start, int64_t file_size,
                       const std::function<void(const GgufMetadata&)>& check) {
  if (std::ssize(start) < std::min(file_size, kKiB)) return false;  // too few to tell what kind of file it is
  GgufHeader header(start, file_size);
  try {
    header.read_metadata();
    if (check) check(header.metadata);
    TensorMap tensors;
    header.read_tensors(tensors, nullptr);
    return true;
  } catch (const Error& error) {
    if (header.is_unfinished()) return false;
    throw_from(name, error);
  }
}

}  // namespace temper
