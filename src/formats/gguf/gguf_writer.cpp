#include <algorithm>
#include <type_traits>

#include "base/error.h"
#include "formats/gguf/gguf.h"
#include "formats/gguf/gguf_types.h"

namespace temper {
namespace {

template <class T>
constexpr GgufValueType value_type() {
  using enum GgufValueType;
  if (std::is_same_v<T, bool>) return kBool;
  if (std::is_same_v<T, uint32_t>) return kU32;
  if (std::is_same_v<T, int32_t>) return kI32;
  if (std::is_same_v<T, int64_t>) return kI64;
  if (std::is_same_v<T, float>) return kF32;
  return std::is_same_v<T, std::string> ? kString : kArray;
}

struct HeaderBytes {
  template <class T>
  void add(const T& number) {
    static_assert(std::is_scalar_v<T>);
    bytes.append(reinterpret_cast<const char*>(&number), sizeof(T));
  }

  void add(const std::string& text) {
    add(uint64_t{text.size()});
    bytes += text;
  }

  template <class T>
  void add(const std::vector<T>& items) {
    add(value_type<T>());
    add(uint64_t{items.size()});
    for (const T& item : items) add(item);
  }

  void add(const GgufValue& value) {
    std::visit(
        [&]<class T>(const T& held) {
          if constexpr (!std::is_same_v<T, std::monostate>) {
            add(value_type<T>());
            add(held);
          }
        },
        value);
  }

  std::string bytes;
};

uint32_t id_of_type(const GgufTensorInfo& info) {
  const TypeTraits& traits = traits_of(info.type);
  TEMPER_ASSERT(traits.gguf_id);
  TEMPER_ASSERT(is_float(info.type) ||
                (info.shape.size() >= 2 && info.shape.back() % traits.block.values == 0));
  return *traits.gguf_id;
}

void write_aligned(AtomicFile& file, std::string_view bytes) {
  file.write(bytes);
  file.write(std::string(round_up(std::ssize(bytes), kGgufAlignment) - bytes.size(), '\0'));
}

}  // namespace

GgufWriter::GgufWriter(const Path& file, const GgufMetadata& metadata, std::vector<GgufTensorInfo> tensors)
    : file_(file), tensors_(std::move(tensors)) {
  TEMPER_ASSERT(metadata.whole_number(kGgufAlignmentKey).value_or(kGgufAlignment) == kGgufAlignment);
  HeaderBytes header{std::string(kGgufMagic)};
  header.add(uint32_t{3});
  header.add(uint64_t{tensors_.size()});
  header.add(uint64_t{metadata.values.size()});
  for (const auto& [key, value] : metadata.values) {
    TEMPER_ASSERT(!std::holds_alternative<std::monostate>(value));
    header.add(key);
    header.add(value);
  }
  int64_t offset = 0;
  for (const GgufTensorInfo& info : tensors_) {
    header.add(info.name);
    header.add(static_cast<uint32_t>(info.shape.size()));
    std::for_each(info.shape.rbegin(), info.shape.rend(), [&](int64_t extent) { header.add(extent); });
    header.add(id_of_type(info));
    header.add(offset);
    offset += round_up(HostTensor{info.type, info.shape}.bytes(), kGgufAlignment);
  }
  write_aligned(file_, header.bytes);
}

void GgufWriter::write(const HostTensor& tensor) {
  TEMPER_ASSERT(written_ < tensors_.size());
  const GgufTensorInfo& info = tensors_[written_++];
  TEMPER_ASSERT(tensor.type == info.type);
  // A stack of matrices may come as one matrix.
  TEMPER_ASSERT(tensor.shape == info.shape ||
                (tensor.shape.size() == 2 && tensor.shape[1] == info.shape.back() &&
                 tensor.count() == HostTensor{.shape = info.shape}.count()));
  write_aligned(file_, {static_cast<const char*>(tensor.data), static_cast<size_t>(tensor.bytes())});
}

void GgufWriter::commit() {
  TEMPER_ASSERT(written_ == tensors_.size());
  file_.commit();
}

}  // namespace temper
