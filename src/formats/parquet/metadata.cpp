#include "formats/parquet/metadata.h"

#include <array>

#include "base/quote.h"
#include "formats/parquet/thrift.h"

// The numbers of fields are those of parquet.thrift.
namespace temper::parquet {
namespace {

void apply_converted_type(int64_t type, Field& field) {
  using enum Meaning;
  constexpr std::array kMeanings = {kText,     kMap,  kMap,       kList,      kText,     kDecimal,  kDate,
                                    kTime,     kTime, kTimestamp, kTimestamp, kUnsigned, kUnsigned, kUnsigned,
                                    kUnsigned, kNone, kNone,      kNone,      kNone,     kJson};
  field.meaning = type < std::ssize(kMeanings) ? kMeanings[type] : kOther;
  if (field.meaning == kTime || field.meaning == kTimestamp) {
    field.scale = type % 2 == 1 ? 3 : 6;  // each comes in milliseconds, then in microseconds
    field.utc = true;
  }
}

// `type` is the member of the LogicalType union that is set, and `details` its struct.
void apply_logical_type(int type, Thrift& details, Field& field) {
  using enum Meaning;
  constexpr std::array kMeanings = {kOther,     kText,  kMap,  kList, kText, kDecimal, kDate, kTime,
                                    kTimestamp, kOther, kNone, kNull, kJson, kOther,   kUuid, kHalf};
  constexpr int kInteger = 10;
  field.meaning = type < std::ssize(kMeanings) ? kMeanings[type] : kOther;
  const bool is_time = field.meaning == kTime || field.meaning == kTimestamp;
  details.fields([&](int id, Thrift& value) {
    if (field.meaning == kDecimal && id == 1) field.scale = value.integer();
    if (type == kInteger && id == 2 && !value.boolean()) field.meaning = kUnsigned;
    if (is_time && id == 1) field.utc = value.boolean();
    if (is_time && id == 2) value.fields([&](int unit, Thrift&) { field.scale = 3 * unit; });
  });
}

Field read_field(Thrift& element) {
  Field field;
  bool has_logical_type = false;
  element.fields([&](int id, Thrift& value) {
    if (id == 1) field.physical = Physical{value.natural()};
    if (id == 2) field.width = value.integer();
    if (id == 3) field.repetition = Repetition{value.integer()};
    if (id == 4) field.name = value.binary();
    if (id == 5) field.children = value.natural();
    if (id == 6 && !has_logical_type) apply_converted_type(value.natural(), field);
    if (id == 7 && field.meaning == Meaning::kDecimal) field.scale = value.integer();
    if (id == 10) {
      has_logical_type = true;
      value.fields([&](int type, Thrift& details) { apply_logical_type(type, details, field); });
    }
  });
  if (field.children > 0) field.physical = Physical::kGroup;
  if (field.physical > Physical::kGroup) {
    fail("{} has the unknown type {}", quote(field.name), static_cast<int64_t>(field.physical));
  }
  const std::array<int64_t, 9> widths = {1, 4, 8, 12, 4, 8, 0, field.width, 0};
  field.width = widths[static_cast<size_t>(field.physical)];
  return field;
}

Chunk read_column_metadata(Thrift& metadata) {
  Chunk chunk;
  int64_t dictionary_offset = 0;
  metadata.fields([&](int id, Thrift& value) {
    if (id == 1) chunk.physical = Physical{value.natural()};
    if (id == 4) chunk.codec = Codec{value.natural()};
    if (id == 5) chunk.values = value.natural();
    if (id == 7) chunk.size = value.natural();
    if (id == 9) chunk.offset = value.natural();
    if (id == 11) dictionary_offset = value.integer();
  });
  // Some writers store 0 for "no dictionary".
  if (dictionary_offset > 0 && dictionary_offset < chunk.offset) chunk.offset = dictionary_offset;
  return chunk;
}

Chunk read_chunk(Thrift& element) {
  Chunk chunk;
  element.fields([&](int id, Thrift& value) {
    if (id == 1) {
      const std::string_view other = value.binary();
      if (!other.empty()) fail("holds only metadata; the rows are in {}", quote(other));
    }
    if (id == 3) chunk = read_column_metadata(value);
    if (id == 8) fail("encrypted Parquet files are not supported");
  });
  return chunk;
}

RowGroup read_row_group(Thrift& element) {
  RowGroup group;
  element.fields([&](int id, Thrift& value) {
    if (id == 3) group.rows = value.natural();
    if (id != 1) return;
    value.elements([&](Thrift& chunk) {
      if (std::ssize(group.chunks) == kMaxFields) fail("a row group has more than {} columns", kMaxFields);
      group.chunks.push_back(read_chunk(chunk));
    });
  });
  return group;
}

// A file is "PAR1", the pages, the footer, the footer's length and "PAR1" again.
std::string_view find_footer(std::string_view file) {
  if (file.starts_with("PARE")) fail("encrypted Parquet files are not supported");
  if (!file.starts_with("PAR1")) {
    fail("expected a Parquet file, which begins with \"PAR1\", found {}", quote(file, 32));
  }
  if (file.size() < 12 || !file.ends_with("PAR1")) {
    fail("a Parquet file ends with \"PAR1\", and this one does not: it may have been cut short");
  }
  const size_t size = load<uint32_t>(file.substr(file.size() - 8));
  if (size > file.size() - 12) fail("damaged: a footer of {} bytes in a file of {}", size, file.size());
  return file.substr(file.size() - 8 - size, size);
}

}  // namespace

Footer::Footer(std::string_view file) : bytes_(find_footer(file)) {
  Cursor in(bytes_);
  Thrift(in).fields([&](int id, Thrift& value) {
    if (id == 3) rows_ = value.natural();
    if (id != 2) return;
    value.elements([&](Thrift& element) {
      if (std::ssize(schema_) == kMaxFields) fail("the schema has more than {} fields", kMaxFields);
      schema_.push_back(read_field(element));
    });
  });
}

void Footer::for_each_row_group(const std::function<void(const RowGroup&)>& visit) const {
  Cursor in(bytes_);
  Thrift(in).fields([&](int id, Thrift& value) {
    if (id == 4) value.elements([&](Thrift& element) { visit(read_row_group(element)); });
  });
}

PageHeader read_page_header(Cursor& in) {
  constexpr int kData = 5, kDictionary = 7, kDataV2 = 8;
  PageHeader page;
  Thrift(in).fields([&](int part, Thrift& outer) {
    if (part == 1) page.type = PageType{outer.natural()};
    if (part == 2) page.size = outer.natural();
    if (part == 3) page.stored_size = outer.natural();
    if (part == 4) page.checksum = static_cast<uint32_t>(outer.integer());
    if (part != kData && part != kDictionary && part != kDataV2) return;
    outer.fields([&](int id, Thrift& value) {
      if (id == 1) page.values = value.natural();
      if (id == (part == kDataV2 ? 4 : 2)) page.encoding = Encoding{value.natural()};
      if (part == kData && id == 3) page.definition_encoding = Encoding{value.natural()};
      if (part == kData && id == 4) page.repetition_encoding = Encoding{value.natural()};
      if (part == kDataV2 && id == 5) page.definition_bytes = value.natural();
      if (part == kDataV2 && id == 6) page.repetition_bytes = value.natural();
      if (part == kDataV2 && id == 7) page.compressed = value.boolean();
    });
  });
  return page;
}

std::string name_of(Encoding encoding) {
  constexpr std::array kNames = {
      "PLAIN",          "GROUP_VAR_INT",       "PLAIN_DICTIONARY",        "RLE",
      "BIT_PACKED",     "DELTA_BINARY_PACKED", "DELTA_LENGTH_BYTE_ARRAY", "DELTA_BYTE_ARRAY",
      "RLE_DICTIONARY", "BYTE_STREAM_SPLIT"};
  const auto number = static_cast<size_t>(encoding);
  return number < kNames.size() ? kNames[number] : fmt::format("number {}", number);
}

}  // namespace temper::parquet
