#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "models/language/files/gguf_mix.h"
#include "quant/dtype.h"

namespace temper {

// A value of --type.
struct ExportType {
  std::string_view name;
  DType type;                  // of most matrices
  std::optional<GgufMix> mix;  // where they differ
  uint32_t gguf_file_type = 0;
};

// `name` is empty for the format's usual default. One that the format lacks is a UsageError.
ExportType export_type(const std::string& format, const std::string& name);

}  // namespace temper
