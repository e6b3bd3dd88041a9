// parquet_rows FILE: for comparison with other readers, prints each row of a Parquet file as a line of JSON.

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "formats/parquet/parquet.h"

int main(int argc, char** argv) try {
  using namespace temper;
  if (argc != 2) fail("usage: parquet_rows FILE");
  read_parquet(argv[1], [](const Json& row, int64_t) { fmt::print("{}\n", to_text(row)); });
  return 0;
} catch (const std::exception& error) {
  temper::log_line(error.what());
  return 1;
}
