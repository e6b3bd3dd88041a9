#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string_view>

namespace temper {

// The numbers of these have no meaning, and are never stored. kTypeTraits has a row for each.
// clang-format off
enum class DType {
  kF32, kF16, kBF16, kI32, kI8, kU8,
  kNF4, kNF4Single, kInt8,
  kQ80, kQ40, kQ50, kQ4K, kQ5K, kQ6K, kMxfp4,
};
// clang-format on

enum class TypeClass {
  kFloat,
  kInteger,
  kPlanar,  // quantised: all of a matrix's codes and then its scales, as quant/quantized.h lays out
  kGguf,    // quantised: rows of blocks that hold their own scales, as in quant/gguf_blocks.h
};

// The unit of storage. For a planar type, `bytes` counts only the codes.
struct BlockSize {
  int64_t values;
  int64_t bytes;
};

// A GGUF file that is mostly of one type: its name for `export --type`, and its general.file_type.
struct GgufFileType {
  std::string_view name;
  uint32_t id = 0;
};

// The encoders and decoders, each in its file of quant/codecs.
struct Codec;
extern const Codec kNF4Codec, kInt8Codec, kQ80Codec, kQ40Codec, kQ50Codec, kQ4KCodec, kQ5KCodec, kQ6KCodec,
    kMxfp4Codec;

struct TypeTraits {
  DType type;
  std::string_view name;  // in messages, options and fingerprints
  TypeClass type_class;
  BlockSize block;
  std::string_view safetensors_name;  // empty if that format lacks the type
  std::optional<uint32_t> gguf_id;    // ggml_type
  GgufFileType gguf_file;             // with no name if `export --format gguf` does not offer the type
  const Codec* codec = nullptr;       // of a quantised type
  bool merged_export = false;         // whether `export --format merged` offers the quantised type
  std::string_view quantize_label;    // what the page calls the type, if --quantize offers it
};

// Lists for users are in the order of these rows.
inline constexpr auto kTypeTraits = [] {
  using enum DType;
  using enum TypeClass;
  // clang-format off
  return std::to_array<TypeTraits>({
      {kF32,       "f32",        kFloat,   {1, 4},     "F32",  0,  {"f32", 0}},
      {kF16,       "f16",        kFloat,   {1, 2},     "F16",  1,  {"f16", 1}},
      {kBF16,      "bf16",       kFloat,   {1, 2},     "BF16", 30, {"bf16", 32}},
      {kI32,       "i32",        kInteger, {1, 4},     "I32"},
      {kI8,        "i8",         kInteger, {1, 1},     "I8"},
      {kU8,        "u8",         kInteger, {1, 1},     "U8"},
      {kNF4,       "nf4",        kPlanar,  {64, 32},   "",     {}, {}, &kNF4Codec, true, "4 bits (QLoRA)"},
      {kNF4Single, "nf4_single", kPlanar,  {64, 32},   "",     {}, {}, &kNF4Codec},
      {kInt8,      "int8",       kPlanar,  {1, 1},     "",     {}, {}, &kInt8Codec, false, "8 bits"},
      {kQ80,       "q8_0",       kGguf,    {32, 34},   "",     8,  {"q8_0", 7},    &kQ80Codec},
      {kQ40,       "q4_0",       kGguf,    {32, 18},   "",     2,  {"q4_0", 2},    &kQ40Codec},
      {kQ50,       "q5_0",       kGguf,    {32, 22},   "",     6,  {},             &kQ50Codec},
      {kQ4K,       "q4_k",       kGguf,    {256, 144}, "",     12, {"q4_k_m", 15}, &kQ4KCodec},
      {kQ5K,       "q5_k",       kGguf,    {256, 176}, "",     13, {},             &kQ5KCodec},
      {kQ6K,       "q6_k",       kGguf,    {256, 210}, "",     14, {},             &kQ6KCodec},
      {kMxfp4,     "mxfp4",      kGguf,    {32, 17},   "",     39, {},             &kMxfp4Codec},
  });
  // clang-format on
}();

// The same rows, each at its own type's number, so that a look-up is one load.
inline constexpr auto kTraitsByType = [] {
  auto rows = kTypeTraits;
  for (const TypeTraits& row : kTypeTraits) rows.at(static_cast<size_t>(row.type)) = row;
  return rows;
}();

constexpr const TypeTraits& traits_of(DType type) { return kTraitsByType.at(static_cast<size_t>(type)); }

constexpr std::string_view name_of(DType type) { return traits_of(type).name; }
constexpr BlockSize block_of(DType type) { return traits_of(type).block; }
constexpr bool is_float(DType type) { return traits_of(type).type_class == TypeClass::kFloat; }
constexpr bool is_gguf_type(DType type) { return traits_of(type).type_class == TypeClass::kGguf; }
constexpr bool is_quantized(DType type) {
  return is_gguf_type(type) || traits_of(type).type_class == TypeClass::kPlanar;
}

// Bytes in one element of a type that is not quantised.
constexpr int64_t size_of(DType type) { return is_quantized(type) ? 1 : block_of(type).bytes; }

// From an array at any address.
template <class Value>
[[gnu::always_inline]] inline Value value_at(const void* values, int64_t index = 0) {
  Value value;
  std::memcpy(&value, static_cast<const char*>(values) + index * sizeof(Value), sizeof(Value));
  return value;
}

inline float bf16_to_float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// Rounds to nearest, ties to even.
inline uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  return static_cast<uint16_t>(is_nan ? (bits >> 16) | 0x40U : (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16);
}

float f16_to_float(uint16_t bits);
uint16_t float_to_f16(float value);  // to nearest, ties to even

// Converts `count` values: any type to itself, or a floating-point type to f32 or bf16.
// Neither pointer needs to be aligned.
void convert(DType from_type, const void* from, DType to_type, void* to, int64_t count);

}  // namespace temper
