#pragma once

#include <string>

namespace temper {

// The flags that say how a dataset's files are read, as docs/data.md describes them.
struct ReadOptions {
  std::string columns;             // "FIELD=COLUMN,..."
  std::string text_rows = "file";  // a row of plain text: "file", "paragraph" or "line"
  bool skip_bad_rows = false;
  std::string encoding;  // iconv's name for it; empty for UTF-8
};

}  // namespace temper
