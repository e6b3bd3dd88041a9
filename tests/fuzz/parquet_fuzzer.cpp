#include "base/json.h"
#include "formats/parquet/parquet.h"
#include "fuzzer.h"

void temper::fuzz(std::string_view input) {
  size_t printed = 0;
  read_parquet_bytes(input, "input", [&](const Json& row, int64_t) {
    printed += row.dump().size();  // throws at a string that is not UTF-8
    if (printed > 100000) fail("enough: a small valid file can hold billions of rows");
  });
}
