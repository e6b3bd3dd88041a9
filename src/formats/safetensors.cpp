// The format: the header's length as a little-endian u64, a JSON header that gives each tensor's dtype,
// shape and [begin, end) within the data, and then the data, which the tensors cover exactly.
#include "formats/safetensors.h"

#include <fmt/ranges.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <set>
#include <span>
#include <tuple>

#include "base/byte_reader.h"
#include "base/error.h"
#include "base/json.h"
#include "base/json_fields.h"
#include "base/log.h"
#include "base/quote.h"

namespace temper {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int64_t kLengthBytes = 8;
constexpr int64_t kMaxHeaderBytes = 16 * kMiB;  // about 100,000 tensors
constexpr size_t kMaxRank = 16;
constexpr int64_t kMaxNumber = int64_t{1} << 62;  // leaves room to add the header's length to an offset
constexpr std::string_view kMetadataKey = "__metadata__";

// A type that is converted to F32 on reading.
struct NumberType {
  std::string_view name;
  int64_t size;  // in bytes
  float (*decode)(const char* bytes);
};

template <class T>
float number_at(const char* bytes) {
  T value{};
  std::memcpy(&value, bytes, sizeof(value));
  return static_cast<float>(value);
}

float e4m3_at(const char* byte) { return e4m3_to_float(*byte); }

// The high byte of an f16.
float e5m2_at(const char* byte) { return f16_to_float(static_cast<uint8_t>(*byte) << 8); }

constexpr std::array kNumberTypes{
    NumberType{"F64", 8, number_at<double>},  NumberType{"F8_E4M3", 1, e4m3_at},
    NumberType{"F8_E5M2", 1, e5m2_at},        NumberType{"I64", 8, number_at<int64_t>},
    NumberType{"I32", 4, number_at<int32_t>}, NumberType{"I16", 2, number_at<int16_t>}};

// The type of its deleter is how release_pages() knows an owner to be a mapped file.
struct Unmap : std::default_delete<const MappedFile> {};

struct Entry {
  std::string name;
  HostTensor tensor;
  int64_t begin = 0;
  int64_t end = 0;
  const NumberType* stored_as = nullptr;
};

void require_length(std::string_view bytes, int64_t wanted) {
  if (std::ssize(bytes) < wanted)
    fail("truncated: wanted {} bytes, found {}; download or copy it again", wanted, bytes.size());
}

std::string_view header_of(std::string_view bytes) {
  refuse_lfs_pointer(bytes);
  require_length(bytes, kLengthBytes);
  const auto length = ByteReader(bytes, "the header's length").number<uint64_t>();
  if (length > kMaxHeaderBytes) {
    fail("not a safetensors file: expected a header of at most {}, found a length of {} bytes",
         format_bytes(kMaxHeaderBytes), length);
  }
  require_length(bytes, kLengthBytes + static_cast<int64_t>(length));
  return bytes.substr(kLengthBytes, length);
}

// Parsing keeps only the last of two equal keys, so this looks at the text, which must be valid JSON.
void refuse_duplicates(std::string_view header) {
  std::set<std::string> names;
  std::ignore = SortedJson::parse(header, [&](int depth, SortedJson::parse_event_t event, SortedJson& key) {
    if (event != SortedJson::parse_event_t::key) return true;
    if (depth == 1 && !names.insert(key.get<std::string>()).second)
      fail("tensor {:?} is listed twice", key.get<std::string>());
    return false;  // no value needs keeping
  });
}

DType type_of(const SortedJson& fields) {
  const std::string name = SortedJsonFields(fields, "").text("dtype");
  std::vector<std::string> known;
  for (const TypeTraits& row : kTypeTraits) {
    if (row.safetensors_name.empty()) continue;
    if (row.safetensors_name == name) return row.type;
    known.emplace_back(row.safetensors_name);
  }
  fail("expected the type {}, found {:?}", either(known), name);
}

std::vector<int64_t> numbers_of(const SortedJson& fields, const char* key) {
  const auto field = fields.find(key);
  if (field == fields.end() || !field->is_array() || field->size() > kMaxRank)
    fail("expected \"{}\" to be a list of at most {} numbers", key, kMaxRank);
  std::vector<int64_t> numbers;
  for (const SortedJson& number : *field) {
    if (!number.is_number_unsigned() || number.get<uint64_t>() > kMaxNumber) {
      fail("expected whole numbers from 0 to 2^62 in \"{}\", found {}", key,
           number.is_number() ? number.dump() : number.type_name());
    }
    numbers.push_back(number.get<int64_t>());
  }
  return numbers;
}

Entry parse_entry(const std::string& name, const SortedJson& fields, std::span<const NumberType> converted) {
  if (!fields.is_object()) fail("expected an object, found {}", fields.type_name());
  const NumberType* stored_as = nullptr;
  for (const NumberType& type : converted) {
    if (fields.value("dtype", SortedJson()) == std::string(type.name)) stored_as = &type;
  }
  HostTensor tensor{.type = stored_as != nullptr ? DType::kF32 : type_of(fields),
                    .shape = numbers_of(fields, "shape")};
  const int64_t size = stored_as != nullptr ? stored_as->size : size_of(tensor.type);
  check_shape_size(tensor.shape, size);

  const std::vector<int64_t> offsets = numbers_of(fields, "data_offsets");
  if (offsets.size() != 2 || offsets[1] - offsets[0] != tensor.count() * size) {
    fail("{} of shape {} takes {} bytes, but its data_offsets are {}",
         stored_as != nullptr ? stored_as->name : name_of(tensor.type), tensor.shape, tensor.count() * size,
         offsets);
  }
  return {name, std::move(tensor), offsets[0], offsets[1], stored_as};
}

// The entries in the order of their data.
std::vector<Entry> parse_entries(const SortedJson& header, std::span<const NumberType> converted) {
  std::vector<Entry> entries;
  for (auto item = header.begin(); item != header.end(); ++item) {
    if (item.key() == kMetadataKey) continue;
    entries.push_back(naming(fmt::format("tensor {:?}", item.key()),
                             [&] { return parse_entry(item.key(), item.value(), converted); }));
  }
  std::ranges::sort(entries, [](const Entry& a, const Entry& b) {
    return std::tie(a.begin, a.end, a.name) < std::tie(b.begin, b.end, b.name);
  });
  return entries;
}

// The length of the data, once it is known that each tensor starts where the one before it ends.
int64_t data_length(const std::vector<Entry>& entries) {
  int64_t end = 0;
  std::string_view previous;
  for (const Entry& entry : entries) {
    if (entry.begin < end) fail("tensors {:?} and {:?} overlap", previous, entry.name);
    if (entry.begin > end)
      fail("tensor {:?}: expected it at offset {}, found {}", entry.name, end, entry.begin);
    end = entry.end;
    previous = entry.name;
  }
  return end;
}

TensorMap read_tensors_of(const Path& file, std::span<const NumberType> converted) {
  const auto mapping = map_weights(file);
  const std::string_view bytes = mapping->bytes();
  const std::string_view text = naming(file.string(), [&] { return header_of(bytes); });
  const auto header = parse_json<SortedJson>(text, file.string());
  const int64_t data_start = kLengthBytes + std::ssize(text);
  std::vector<Entry> entries;
  naming(file.string(), [&] {
    if (!header.is_object()) fail("expected a JSON object as the header, found {}", header.type_name());
    refuse_duplicates(text);
    entries = parse_entries(header, converted);
    const int64_t length = data_start + data_length(entries);
    require_length(bytes, length);
    if (std::ssize(bytes) > length)
      fail("longer than its header says: wanted {} bytes, found {}", length, bytes.size());
  });

  TensorMap tensors;
  for (Entry& entry : entries) {
    const char* data = bytes.data() + data_start + entry.begin;
    entry.tensor.data = data;
    entry.tensor.owner = mapping;
    if (const NumberType* type = entry.stored_as) {
      std::vector<float> values(entry.tensor.count());
      for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = type->decode(data + i * type->size);
      entry.tensor = HostTensor::from_floats(std::move(values), entry.tensor.shape);
    }
    tensors.emplace(std::move(entry.name), std::move(entry.tensor));
  }
  return tensors;
}

}  // namespace

std::shared_ptr<const MappedFile> map_weights(const Path& file) { return {new MappedFile(file), Unmap()}; }

void refuse_lfs_pointer(std::string_view bytes) {
  if (bytes.starts_with("version https://git-lfs"))
    fail("expected weights, found a Git LFS pointer; run `git lfs pull` in its repository");
}

void check_shape_size(const std::vector<int64_t>& shape, int64_t value_bytes) {
  // A zero does not excuse the other extents, whose products callers use as strides.
  int64_t room = kMaxNumber / value_bytes;
  for (const int64_t extent : shape) room /= std::max<int64_t>(extent, 1);
  if (room == 0) fail("the size of shape {} overflows", shape);
}

TensorMap read_safetensors(const Path& file) { return read_tensors_of(file, {}); }
TensorMap read_safetensors_as_numbers(const Path& file) { return read_tensors_of(file, kNumberTypes); }

std::string read_safetensors_note(const Path& file, const std::string& key) {
  const MappedFile mapping(file);
  const std::string_view text = naming(file.string(), [&] { return header_of(mapping.bytes()); });
  const auto header = parse_json<SortedJson>(text, file.string());
  const auto place = SortedJson::json_pointer() / std::string(kMetadataKey) / key;
  return header.contains(place) && header.at(place).is_string() ? header.at(place).get<std::string>() : "";
}

void release_pages(const HostTensor& tensor) {
  // On memory that has no file behind it, MADV_DONTNEED would zero the values.
  if (std::get_deleter<Unmap>(tensor.owner) == nullptr) return;
  const auto lead = static_cast<int64_t>(reinterpret_cast<uintptr_t>(tensor.data) % getpagesize());
  madvise(const_cast<char*>(static_cast<const char*>(tensor.data)) - lead, lead + tensor.bytes(),
          MADV_DONTNEED);
}

std::string safetensors_header(const OrderedTensors& tensors, std::string_view format) {
  std::string header = fmt::format(R"({{"{}":{{"format":"{}"}})", kMetadataKey, format);
  int64_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    const std::string_view type = traits_of(tensor.type).safetensors_name;
    TEMPER_ASSERT(!type.empty() && name != kMetadataKey);
    header += fmt::format(R"(,{}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", to_text(name), type,
                          fmt::join(tensor.shape, ","), offset, offset + tensor.bytes());
    offset += tensor.bytes();
  }
  header += '}';
  header.resize(round_up(std::ssize(header), kLengthBytes), ' ');  // aligns the data
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(uint64_t{header.size()});
  return std::string(length.data(), length.size()) + header;
}

void write_safetensors(const Path& file, const TensorMap& tensors, std::string_view format) {
  // Wide types come first, so that every tensor is aligned.
  const auto place = [](DType type) { return std::pair(-size_of(type), traits_of(type).safetensors_name); };
  OrderedTensors ordered(tensors.begin(), tensors.end());
  std::ranges::stable_sort(ordered, {}, [&](const auto& entry) { return place(entry.second.type); });
  AtomicFile output(file);
  output.write(safetensors_header(ordered, format));
  for (const auto& [name, tensor] : ordered)
    output.write({static_cast<const char*>(tensor.data), static_cast<size_t>(tensor.bytes())});
  output.commit();
}

}  // namespace temper
