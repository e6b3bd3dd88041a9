#pragma once

#include <string>

#include "base/option.h"

namespace temper {

// How a dataset's files are read.
struct ReadOptions {
  std::string columns;
  std::string text_rows = "file";
  bool skip_bad_rows = false;
  std::string encoding;  // empty for UTF-8

  void declare(OptionTable& table) {
    const auto add = table.section({"Data", ModelKind::kText, Recorded::kNoted});
    add("columns", OptionField(columns).as(OptionType::kMapping),
        "Other names for the fields, as in prompt=email,completion=topic",
        {.placeholder = "FIELD=COLUMN,...", .key = "/data/columns"});
    add("text-rows", text_rows, "What a row of plain text is",
        {.choices = {"file", "paragraph", "line"}, .key = "/data/text_rows"});
    add("encoding", encoding, "The data's encoding, as iconv names it",
        {.placeholder = "NAME", .usual = "UTF-8", .key = "/data/encoding"});
    const auto add_for_any = table.section({"Data", {}, Recorded::kNoted});
    add_for_any("skip-bad-rows", skip_bad_rows, "Count and skip broken rows or images instead of stopping",
                {.key = "/data/skip_bad_rows"});
  }
};

}  // namespace temper
