#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "base/non_copyable.h"
#include "formats/parquet/encodings.h"
#include "formats/parquet/schema.h"

namespace temper::parquet {

// Shared by a file's columns.
struct PageAccount {
  int64_t held = 0;    // bytes of memory, now
  int64_t passed = 0;  // bytes of the file that have been read
};

// Refuses a chunk that ColumnReader cannot read, or that cannot hold `rows` rows.
void check_chunk(const Chunk& chunk, const Column& column, int64_t rows, std::string_view file);

// Walks through one checked chunk, holding its dictionary and one page. Each entry has levels, and a value if
// its definition level is the column's highest.
class ColumnReader : NonCopyable {
 public:
  ColumnReader(const Chunk& chunk, const Column& column, std::string_view file, PageAccount& account);
  ~ColumnReader() { account_.held -= page_.charge + dictionary_page_.charge; }

  bool finished() const { return !peeked_ && left_in_page_ == 0 && left_after_page_ == 0; }
  Levels peek();
  // Consumes an entry, which must have these levels. Its value, if any, is valid until the next call.
  std::string_view take(Levels expected);

 private:
  struct Page {
    std::unique_ptr<char[]> memory;  // of a compressed page; any other is read where it lies
    int64_t charge = 0;
  };

  void next_page();
  void start_data_page(const PageHeader& header, std::string_view stored);
  std::string_view open(const PageHeader& header, std::string_view stored, int64_t extra_bytes, Page& page);

  const Column& column_;
  Codec codec_;
  Cursor in_;
  PageAccount& account_;
  Page page_, dictionary_page_;
  Dictionary dictionary_;
  int64_t left_in_page_ = 0, left_after_page_;
  RunDecoder repetitions_, definitions_;
  Encoding encoding_ = Encoding::kPlain;
  std::string_view value_bytes_;
  ValueDecoder values_;  // made for the first value: a page of nulls may lack even a decoder's header
  Levels levels_;
  bool peeked_ = false;
};

}  // namespace temper::parquet
