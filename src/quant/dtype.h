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
  kF32, kF16, kBF16, kI32, kI8, kU8, kU32, kE4M3,
  kNF4, kNF4Single, kInt8, kFp8,
  kQ80, kQ6K, kQ5K, kQ51, kQ50, kQ4K, kQ41, kQ40, kQ3K, kQ2K, kMxfp4,
  kIq4Nl, kIq4Xs, kIq3S, kIq3Xxs, kIq2S, kIq2Xs, kIq2Xxs, kIq1M, kIq1S,
  kFirstMlx,  // and one after it for each further row of kMlxFormats
};
// clang-format on

enum class TypeClass {
  kFloat,
  kInteger,  // also codes that mean nothing without another tensor's scales
  kPlanar,   // quantised: all of a matrix's codes and then its scales, as quant/quantized.h lays out
  kGguf,  // quantised: rows of blocks that hold their own scales, as in quant/gguf_blocks.h. MLX's types are
          // kept in this way too, but have no gguf_id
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
extern const Codec kNF4Codec, kInt8Codec, kFp8Codec, kQ80Codec, kQ6KCodec, kQ5KCodec, kQ51Codec, kQ50Codec,
    kQ4KCodec, kQ41Codec, kQ40Codec, kQ3KCodec, kQ2KCodec, kMxfp4Codec, kIq4NlCodec, kIq4XsCodec, kIq3SCodec,
    kIq3XxsCodec, kIq2SCodec, kIq2XsCodec, kIq2XxsCodec, kIq1MCodec, kIq1SCodec, kMlxCodec;

// Unsigned codes in groups that share a scale and a bias, as quant/affine.h lays out.
struct AffineFormat {
  int bits = 0;
  int group = 0;
  DType scale_type = DType::kF16;

  bool operator==(const AffineFormat&) const = default;
};

struct MlxFormat {
  AffineFormat format;
  std::array<char, 16> name;  // "mlx4_g64_bf16"
};

inline constexpr auto kMlxFormats = [] {
  std::array<MlxFormat, 36> formats{};
  MlxFormat* next = formats.data();
  for (const DType scale_type : {DType::kBF16, DType::kF16}) {
    for (const int group : {32, 64, 128}) {
      for (const int bits : {2, 3, 4, 5, 6, 8}) {
        next->format = {bits, group, scale_type};
        size_t length = 0;
        for (const char* part : {"mlx",
                                 group == 32   ? "?_g32"
                                 : group == 64 ? "?_g64"
                                               : "?_g128",
                                 scale_type == DType::kF16 ? "_f16" : "_bf16"}) {
          for (; *part != 0; ++part)
            next->name[length++] = *part == '?' ? static_cast<char>('0' + bits) : *part;
        }
        ++next;
      }
    }
  }
  return formats;
}();

constexpr DType mlx_type_at(size_t row) {
  return static_cast<DType>(static_cast<size_t>(DType::kFirstMlx) + row);
}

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
  const auto listed = std::to_array<TypeTraits>({
      {kF32,       "f32",        kFloat,   {1, 4},     "F32",  0,  {"f32", 0}},
      {kF16,       "f16",        kFloat,   {1, 2},     "F16",  1,  {"f16", 1}},
      {kBF16,      "bf16",       kFloat,   {1, 2},     "BF16", 30, {"bf16", 32}},
      {kI32,       "i32",        kInteger, {1, 4},     "I32"},
      {kI8,        "i8",         kInteger, {1, 1},     "I8"},
      {kU8,        "u8",         kInteger, {1, 1},     "U8"},
      {kU32,       "u32",        kInteger, {1, 4},     "U32"},
      {kE4M3,      "f8_e4m3",    kInteger, {1, 1},     "F8_E4M3"},
      {kNF4,       "nf4",        kPlanar,  {64, 32},   "",     {}, {}, &kNF4Codec, true, "4 bits (QLoRA)"},
      {kNF4Single, "nf4_single", kPlanar,  {64, 32},   "",     {}, {}, &kNF4Codec},
      {kInt8,      "int8",       kPlanar,  {1, 1},     "",     {}, {}, &kInt8Codec, false, "8 bits"},
      {kFp8,       "fp8",        kPlanar,  {1, 1},     "",     {}, {}, &kFp8Codec},
      {kQ80,       "q8_0",       kGguf,    {32, 34},   "",     8,  {"q8_0", 7},       &kQ80Codec},
      {kQ6K,       "q6_k",       kGguf,    {256, 210}, "",     14, {"q6_k", 18},      &kQ6KCodec},
      {kQ5K,       "q5_k",       kGguf,    {256, 176}, "",     13, {"q5_k_m", 17},    &kQ5KCodec},
      {kQ51,       "q5_1",       kGguf,    {32, 24},   "",     7,  {"q5_1", 9},       &kQ51Codec},
      {kQ50,       "q5_0",       kGguf,    {32, 22},   "",     6,  {"q5_0", 8},       &kQ50Codec},
      {kQ4K,       "q4_k",       kGguf,    {256, 144}, "",     12, {"q4_k_m", 15},    &kQ4KCodec},
      {kQ41,       "q4_1",       kGguf,    {32, 20},   "",     3,  {"q4_1", 3},       &kQ41Codec},
      {kQ40,       "q4_0",       kGguf,    {32, 18},   "",     2,  {"q4_0", 2},       &kQ40Codec},
      {kQ3K,       "q3_k",       kGguf,    {256, 110}, "",     11, {"q3_k_m", 12},    &kQ3KCodec},
      {kQ2K,       "q2_k",       kGguf,    {256, 84},  "",     10, {"q2_k", 10},      &kQ2KCodec},
      {kMxfp4,     "mxfp4",      kGguf,    {32, 17},   "",     39, {"mxfp4_moe", 38}, &kMxfp4Codec},
      {kIq4Nl,     "iq4_nl",     kGguf,    {32, 18},   "",     20, {},                &kIq4NlCodec},
      {kIq4Xs,     "iq4_xs",     kGguf,    {256, 136}, "",     23, {},                &kIq4XsCodec},
      {kIq3S,      "iq3_s",      kGguf,    {256, 110}, "",     21, {},                &kIq3SCodec},
      {kIq3Xxs,    "iq3_xxs",    kGguf,    {256, 98},  "",     18, {},                &kIq3XxsCodec},
      {kIq2S,      "iq2_s",      kGguf,    {256, 82},  "",     22, {},                &kIq2SCodec},
      {kIq2Xs,     "iq2_xs",     kGguf,    {256, 74},  "",     17, {},                &kIq2XsCodec},
      {kIq2Xxs,    "iq2_xxs",    kGguf,    {256, 66},  "",     16, {},                &kIq2XxsCodec},
      {kIq1M,      "iq1_m",      kGguf,    {256, 56},  "",     29, {},                &kIq1MCodec},
      {kIq1S,      "iq1_s",      kGguf,    {256, 50},  "",     19, {},                &kIq1SCodec},
  });
  // clang-format on
  std::array<TypeTraits, listed.size() + kMlxFormats.size()> rows{};
  TypeTraits* next = rows.data();
  for (const TypeTraits& row : listed) *next++ = row;
  for (size_t i = 0; i < kMlxFormats.size(); ++i) {
    const AffineFormat format = kMlxFormats[i].format;
    *next++ = {mlx_type_at(i),
               kMlxFormats[i].name.data(),
               kGguf,
               {format.group, 4 + format.group * format.bits / 8},
               "",
               {},
               {},
               &kMlxCodec};
  }
  return rows;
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

// PyTorch's float8_e4m3fn: a bias of 7, no infinity, and NaN where all seven low bits are set.
float e4m3_to_float(uint8_t bits);
constexpr bool is_e4m3_nan(uint8_t bits) { return (bits & 0x7f) == 0x7f; }

// Converts `count` values: any type to itself, or a floating-point type to f32 or bf16.
// Neither pointer needs to be aligned.
void convert(DType from_type, const void* from, DType to_type, void* to, int64_t count);

}  // namespace temper
