#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace temper::parquet {

// The checksum of gzip, which Parquet's pages use too.
uint32_t crc32(std::string_view bytes);

// Decompresses one or more gzip members (RFC 1952 and 1951), and returns how much of `to` they fill.
size_t gunzip(std::string_view from, std::span<char> to);

}  // namespace temper::parquet
