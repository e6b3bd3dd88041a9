#pragma once

#include <span>

#include "base/files.h"
#include "data/text/dataset_builder.h"

namespace temper {

// Gives the files' rows to `builder`, in order. They are parsed and encoded on the threads of its options.
void read_files(std::span<const Path> files, DatasetBuilder& builder);

}  // namespace temper
