// A zip archive ends with a record that points to a directory, whose records point to the entries. A field
// that is all ones has its real value in a Zip64 record.
#include "formats/pytorch/zip.h"

#include <algorithm>

#include "base/byte_reader.h"
#include "base/quote.h"

namespace temper {
namespace {

constexpr std::string_view kZipEntry = "PK\3\4";
constexpr std::string_view kZipDirectoryRecord = "PK\1\2";
constexpr std::string_view kZipEnd = "PK\5\6";
constexpr std::string_view kZip64End = "PK\6\6";
constexpr std::string_view kZip64Locator = "PK\6\7";
constexpr size_t kZipEndBytes = 22;
constexpr size_t kZip64LocatorBytes = 20;
constexpr uint64_t kMaxZipEntries = 1 << 20;

struct ZipDirectory {
  uint64_t count = 0;
  uint64_t offset = 0;
};

// Reads on from the signature of the record at `offset`.
ByteReader zip_record(std::string_view archive, uint64_t offset, std::string_view signature) {
  ByteReader reader(archive, "the zip archive");
  reader.take(offset);
  if (reader.take(signature.size()) != signature)
    fail("the zip archive is damaged: expected the record {:?} at offset {}", signature, offset);
  return reader;
}

ZipDirectory find_zip_directory(std::string_view archive) {
  const size_t tail = archive.size() - std::min(archive.size(), kZipEndBytes + UINT16_MAX);  // with a comment
  const size_t found = archive.substr(tail).rfind(kZipEnd);
  if (found == std::string_view::npos)
    fail("truncated: the zip archive has no directory at its end; download or copy it again");
  const size_t end = tail + found;
  ByteReader last(zip_record(archive, end, kZipEnd).take(kZipEndBytes - kZipEnd.size()), "the zip archive");
  if (end >= kZip64LocatorBytes && archive.substr(end - kZip64LocatorBytes).starts_with(kZip64Locator)) {
    ByteReader locator = zip_record(archive, end - kZip64LocatorBytes, kZip64Locator);
    locator.take(4);
    ByteReader record = zip_record(archive, locator.number<uint64_t>(), kZip64End);
    record.take(28);
    const auto count = record.number<uint64_t>();
    record.take(8);
    return {.count = count, .offset = record.number<uint64_t>()};
  }
  last.take(6);
  const auto count = last.number<uint16_t>();
  last.take(4);
  return {.count = count, .offset = last.number<uint32_t>()};
}

ByteReader zip64_values(std::string_view extra) {
  ByteReader fields(extra, "the zip directory");
  while (fields.rest().size() >= 4) {
    const auto tag = fields.number<uint16_t>();
    const std::string_view body = fields.take(fields.number<uint16_t>());
    if (tag == 1) return {body, "the zip directory"};
  }
  return {"", "the zip directory"};
}

std::string_view zip_entry_bytes(std::string_view archive, uint64_t offset, uint64_t size) {
  ByteReader header = zip_record(archive, offset, kZipEntry);
  header.take(22);
  const auto name_bytes = header.number<uint16_t>();
  header.take(name_bytes + header.number<uint16_t>());
  return header.take(size);
}

}  // namespace

std::map<std::string_view, std::string_view> stored_zip_entries(std::string_view archive) {
  auto [count, next] = find_zip_directory(archive);
  if (count > kMaxZipEntries) fail("expected at most {} zip entries, found {}", kMaxZipEntries, count);
  std::map<std::string_view, std::string_view> entries;
  for (; count > 0; --count) {
    ByteReader record = zip_record(archive, next, kZipDirectoryRecord);
    record.take(4);
    const bool encrypted = (record.number<uint16_t>() & 1) != 0;
    const bool compressed = record.number<uint16_t>() != 0;
    record.take(8);
    uint64_t stored_size = record.number<uint32_t>();
    uint64_t size = record.number<uint32_t>();
    const auto name_bytes = record.number<uint16_t>();
    const auto extra_bytes = record.number<uint16_t>();
    const auto comment_bytes = record.number<uint16_t>();
    record.take(8);
    uint64_t offset = record.number<uint32_t>();
    const std::string_view name = record.take(name_bytes);
    ByteReader wide = zip64_values(record.take(extra_bytes));
    record.take(comment_bytes);
    next = archive.size() - record.rest().size();
    for (uint64_t* field : {&size, &stored_size, &offset}) {
      if (*field == UINT32_MAX) *field = wide.number<uint64_t>();
    }
    if (encrypted || compressed || stored_size != size) {
      fail("the zip entry {} is compressed or encrypted; expected it stored, as torch.save writes it",
           quote(name, 200));
    }
    if (!entries.emplace(name, zip_entry_bytes(archive, offset, size)).second)
      fail("the zip entry {} is listed twice", quote(name, 200));
  }
  return entries;
}

}  // namespace temper
