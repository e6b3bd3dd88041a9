#include "formats/parquet/column.h"

#define ZLIB_CONST
#include <snappy-c.h>
#include <zlib.h>
#include <zstd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <span>
#include <utility>

#include "base/log.h"

namespace temper::parquet {
namespace {

// Decompresses one or more gzip members, and returns how much of `to` they fill.
size_t gunzip(std::string_view from, std::span<char> to) {
  constexpr int kGzipWindow = MAX_WBITS + 16;
  z_stream stream{.next_in = reinterpret_cast<const Bytef*>(from.data()),
                  .avail_in = static_cast<uInt>(from.size()),
                  .next_out = reinterpret_cast<Bytef*>(to.data()),
                  .avail_out = static_cast<uInt>(to.size())};
  if (inflateInit2(&stream, kGzipWindow) != Z_OK) throw std::bad_alloc();
  const std::unique_ptr<z_stream, int (*)(z_stream*)> owner(&stream, inflateEnd);
  for (; stream.avail_in > 0; inflateReset(&stream)) {
    if (inflate(&stream, Z_FINISH) != Z_STREAM_END)
      fail("damaged: a page's gzip data: {}",
           stream.msg != nullptr ? stream.msg : "it has another size than stated");
  }
  return to.size() - stream.avail_out;
}

// Whether `from` gave exactly `size` bytes.
bool decompress(Codec codec, std::string_view from, char* to, size_t size) {
  if (codec == Codec::kGzip) return gunzip(from, {to, size}) == size;
  if (codec == Codec::kZstd) return ZSTD_decompress(to, size, from.data(), from.size()) == size;
  size_t written = size;
  return snappy_uncompress(from.data(), from.size(), to, &written) == SNAPPY_OK && written == size;
}

void check_codec(Codec codec) {
  if (codec <= Codec::kGzip || codec == Codec::kZstd) return;
  constexpr std::array kNames = {"none", "snappy", "gzip", "LZO", "Brotli", "LZ4", "zstd", "LZ4"};
  const auto number = static_cast<size_t>(codec);
  fail("{} compression is not supported; write the file with snappy, zstd, gzip or none",
       number < kNames.size() ? kNames[number] : fmt::format("type {}", number));
}

RunDecoder level_decoder(std::string_view bytes, int highest) {
  return {bytes, static_cast<int>(std::bit_width(static_cast<unsigned>(highest)))};
}

// In a version 1 page, levels follow their length, and are absent if all would be 0.
std::string_view take_levels(Cursor& in, Encoding encoding, int highest) {
  if (highest == 0) return {};
  if (encoding != Encoding::kRle) fail("the encoding {} is not supported for levels", name_of(encoding));
  return in.take_sized();
}

}  // namespace

void check_chunk(const Chunk& chunk, const Column& column, int64_t rows, std::string_view file) {
  if (chunk.physical != column.field.physical) fail("damaged: a row group and the schema differ in its type");
  check_codec(chunk.codec);
  if (chunk.offset + chunk.size > std::ssize(file)) {
    fail("damaged: {} bytes at offset {} of a file of {}", chunk.size, chunk.offset, file.size());
  }
  if (column.highest.repetition == 0 ? chunk.values != rows : chunk.values < rows) {
    fail("damaged: {} values for {} rows", chunk.values, rows);
  }
}

ColumnReader::ColumnReader(const Chunk& chunk, const Column& column, std::string_view file,
                           PageAccount& account)
    : column_(column),
      codec_(chunk.codec),
      in_(file.substr(chunk.offset, chunk.size)),
      account_(account),
      left_after_page_(chunk.values) {}

Levels ColumnReader::peek() {
  if (peeked_) return levels_;
  if (finished()) fail("damaged: the column ends before its row group does");
  while (left_in_page_ == 0) next_page();
  --left_in_page_;
  if (column_.highest.repetition > 0) levels_.repetition = static_cast<int>(repetitions_.next());
  if (column_.highest.definition > 0) levels_.definition = static_cast<int>(definitions_.next());
  peeked_ = true;
  return levels_;
}

std::string_view ColumnReader::take(Levels expected) {
  if (peek() != expected) {
    fail("damaged: expected repetition and definition levels {} and {}, found {} and {}", expected.repetition,
         expected.definition, levels_.repetition, levels_.definition);
  }
  peeked_ = false;
  if (levels_.definition < column_.highest.definition) return {};
  if (!values_) values_ = value_decoder(encoding_, value_bytes_, column_.field, dictionary_);
  return values_();
}

void ColumnReader::next_page() {
  if (in_.rest().empty()) fail("damaged: the pages end {} values too soon", left_after_page_);
  const size_t before = in_.rest().size();
  const PageHeader header = read_page_header(in_);
  const std::string_view stored = in_.take(header.stored_size);
  account_.passed += static_cast<int64_t>(before - in_.rest().size());
  if (header.checksum &&
      header.checksum != crc32_z(0, reinterpret_cast<const Bytef*>(stored.data()), stored.size())) {
    fail("damaged: a page does not match its checksum");
  }
  values_ = nullptr;
  if (header.type == PageType::kData || header.type == PageType::kDataV2) {
    start_data_page(header, stored);
  } else if (header.type == PageType::kDictionary) {
    if (header.encoding != Encoding::kPlain && header.encoding != Encoding::kPlainDictionary) {
      fail("the encoding {} is not supported for a dictionary", name_of(header.encoding));
    }
    dictionary_ = {};
    const int64_t index_bytes = column_.field.width > 0 ? 0 : std::min(4 * header.values, header.size);
    dictionary_ =
        Dictionary(open(header, stored, index_bytes, dictionary_page_), header.values, column_.field);
  }  // Pages of other types hold no values.
}

void ColumnReader::start_data_page(const PageHeader& header, std::string_view stored) {
  if (header.values > left_after_page_) {
    fail("damaged: a page has {} values, and its column only {} more", header.values, left_after_page_);
  }
  // DELTA_BYTE_ARRAY keeps a copy of the last value, in a string that grows by doubling.
  const int64_t copy_bytes = header.encoding == Encoding::kDeltaBytes ? 2 * header.size : 0;
  Cursor in(stored);
  std::string_view repetitions = in.take(header.repetition_bytes);
  std::string_view definitions = in.take(header.definition_bytes);
  in = Cursor(open(header, in.rest(), copy_bytes, page_));
  if (header.type == PageType::kData) {
    repetitions = take_levels(in, header.repetition_encoding, column_.highest.repetition);
    definitions = take_levels(in, header.definition_encoding, column_.highest.definition);
  }
  repetitions_ = level_decoder(repetitions, column_.highest.repetition);
  definitions_ = level_decoder(definitions, column_.highest.definition);
  encoding_ = header.encoding;
  value_bytes_ = in.rest();
  left_in_page_ = header.values;
  left_after_page_ -= header.values;
}

// Replaces `page` with the part of a page that may be compressed. Its decoder will need `extra_bytes`.
std::string_view ColumnReader::open(const PageHeader& header, std::string_view stored, int64_t extra_bytes,
                                    Page& page) {
  page.memory.reset();
  const int64_t charge = std::max(header.size, header.stored_size) + extra_bytes;
  account_.held += charge - std::exchange(page.charge, charge);
  if (account_.held > kMaxPageBytes) {
    fail("a page of {} takes the columns' pages over the limit of {}; write the file with smaller pages",
         format_bytes(header.size), format_bytes(kMaxPageBytes));
  }
  const int64_t size = header.size - header.repetition_bytes - header.definition_bytes;
  if (codec_ == Codec::kNone || !header.compressed || stored.empty() || size < 0) {
    if (size != std::ssize(stored))
      fail("damaged: expected a page of {} bytes, found {}", size, stored.size());
    return stored;
  }
  page.memory.reset(new char[size]);  // not zeroed, so a false size touches no memory
  if (!decompress(codec_, stored, page.memory.get(), size)) {
    fail("damaged: a page does not decompress to its stated {} bytes", size);
  }
  return {page.memory.get(), static_cast<size_t>(size)};
}

}  // namespace temper::parquet
