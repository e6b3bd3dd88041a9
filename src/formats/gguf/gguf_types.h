#pragma once

#include <cstdint>
#include <string_view>

// The format's numbers, which its reader and writer share.
//
// A file is "GGUF", a u32 version, u64 counts of tensors and of keys, the keys (a string, a u32 type and a
// value), the tensors' entries (a string, a u32 rank, u64 extents with the fastest first, a u32 type and a
// u64 offset) and then, aligned, the data that those offsets count from. A string is a u64 length and bytes;
// an array is a u32 type, a u64 count and values. All is little-endian.
namespace temper {

constexpr std::string_view kGgufMagic = "GGUF";
constexpr int64_t kGgufAlignment = 32;  // unless this key gives another
constexpr const char* kGgufAlignmentKey = "general.alignment";

enum class GgufValueType : uint32_t {
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kF32,
  kBool,
  kString,
  kArray,
  kU64,
  kI64,
  kF64
};

}  // namespace temper
