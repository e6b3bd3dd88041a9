#pragma once

#include <functional>
#include <string_view>

#include "jobs/export/merged_model.h"

namespace temper {

// The tensors that a folder has for each module, by their names.
struct FolderLayout {
  std::function<TensorMap(const Module&)> shapes;  // and types, without data
  std::function<TensorMap(const Module&)> tensors;
  std::string_view format = "pt";  // as for write_safetensors()
};

// Writes safetensors files, with an index if there are several. A module's tensors stay in one file, and only
// one module is in memory at a time.
void write_shards(const Path& folder, MergedModel& model, const FolderLayout& layout, int64_t shard_bytes,
                  const ExportProgress& progress);

}  // namespace temper
