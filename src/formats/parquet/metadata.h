#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/integers.h"
#include "formats/parquet/cursor.h"

// The parts of parquet.thrift that reading needs. Enumerations have the numbers that files store.
namespace temper::parquet {

// Together these keep the reader under 1 GiB, whatever a file claims.
constexpr int64_t kMaxFields = 20000;          // in a schema, at all depths
constexpr int kMaxSchemaDepth = 64;            // a list takes two levels
constexpr int64_t kMaxPageBytes = 512 * kMiB;  // every column's current page and dictionary, together
constexpr int64_t kMaxRowBytes = 128 * kMiB;   // one row as JSON values

enum class Physical : int64_t {
  kBoolean,
  kInt32,
  kInt64,
  kInt96,
  kFloat,
  kDouble,
  kBytes,
  kFixedBytes,
  kGroup
};
enum class Repetition : int64_t { kRequired, kOptional, kRepeated };
enum class Codec : int64_t { kNone, kSnappy, kGzip, kZstd = 6 };
enum class PageType : int64_t { kData, kIndex, kDictionary, kDataV2 };
enum class Encoding : int64_t {
  kPlain,
  kPlainDictionary = 2,
  kRle,
  kBitPacked,
  kDeltaIntegers,
  kDeltaLengths,
  kDeltaBytes,
  kRleDictionary,
  kByteStreamSplit,
};

std::string name_of(Encoding encoding);

// What a field's logical type, or the older converted type, says that its values are.
enum class Meaning {
  kNone,
  kList,
  kMap,
  kText,
  kJson,
  kUnsigned,
  kHalf,
  kDecimal,
  kDate,
  kTime,
  kTimestamp,
  kUuid,
  kNull,
  kOther,
};

// The schema is a tree of these, listed depth first.
struct Field {
  std::string_view name;
  Physical physical = Physical::kGroup;
  int64_t width = 0;  // bytes in a value; 0 for kBytes, whose values each have their own
  Repetition repetition = Repetition::kRequired;
  int64_t children = 0;
  Meaning meaning = Meaning::kNone;
  int64_t scale = 0;  // digits after the point: of a decimal, or of the seconds in a time
  bool utc = false;
};

// One column of one row group.
struct Chunk {
  Physical physical = Physical::kGroup;
  Codec codec = Codec::kNone;
  int64_t values = 0;  // nulls and empty lists count
  int64_t offset = 0, size = 0;
};

struct RowGroup {
  int64_t rows = 0;
  std::vector<Chunk> chunks;
};

// Views the file's bytes. Row groups are parsed one at a time, since a file may have any number.
class Footer {
 public:
  explicit Footer(std::string_view file);

  const std::vector<Field>& schema() const { return schema_; }
  int64_t rows() const { return rows_; }
  void for_each_row_group(const std::function<void(const RowGroup&)>& visit) const;

 private:
  std::string_view bytes_;
  std::vector<Field> schema_;
  int64_t rows_ = 0;
};

struct PageHeader {
  PageType type = PageType::kIndex;
  int64_t size = 0, stored_size = 0;  // before and after compression
  std::optional<uint32_t> checksum;
  int64_t values = 0;
  Encoding encoding = Encoding::kPlain;
  Encoding repetition_encoding = Encoding::kRle, definition_encoding = Encoding::kRle;
  // Version 2 pages begin with their levels, which are never compressed.
  int64_t repetition_bytes = 0, definition_bytes = 0;
  bool compressed = true;
};

PageHeader read_page_header(Cursor& in);

}  // namespace temper::parquet
