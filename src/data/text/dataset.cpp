#include "data/text/dataset.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "data/files/data_files.h"
#include "data/files/excerpt.h"
#include "data/text/dataset_builder.h"
#include "data/text/row_jobs.h"

namespace temper {
namespace {

// For a folder, also logs which files are read and which are not.
std::vector<Path> files_to_read(const Path& data, bool held_out) {
  const DataFiles found = find_data_files(data, held_out);
  const std::vector<Path>* chosen = &found.train;
  if (held_out && !found.test.empty()) chosen = &found.test;
  if (held_out && !found.valid.empty()) chosen = &found.valid;
  Excerpt read(5), left(10);
  for (const std::vector<Path>* files : {&found.train, &found.valid, &found.test, &found.other}) {
    for (const Path& file : *files)
      (files == chosen ? read : left).add(file.lexically_relative(data).string());
  }
  if (chosen->front() != data)
    inform("{}: reading {}{}", data, read.text(), left.empty() ? "" : "; not " + left.text());
  return *chosen;
}

}  // namespace

DatasetOptions dataset_options(std::optional<int64_t> wanted, std::optional<int64_t> context,
                               const ReadOptions& read, bool held_out, int threads) {
  if (context && wanted > context)
    warn("--max-length {} exceeds the model's context of {} tokens", *wanted, *context);
  if (wanted) return {*wanted, read, held_out, threads, *wanted};
  return {context.value_or(DatasetOptions().max_length), read, held_out, threads};
}

Dataset load_dataset(const Path& data, const TextCodec& codec, const DatasetOptions& options) {
  if (const int64_t least = std::min(options.max_length, options.piece_length); least < 2)
    fail("expected a maximum length of at least 2 tokens, found {}", least);
  DatasetBuilder builder(data, codec, options);
  read_files(files_to_read(data, options.held_out), builder);
  return builder.finish();
}

std::string describe(const Dataset& dataset) {
  return fmt::format("{} rows ({}): {} cut, {} without targets, {} skipped", dataset.rows_read,
                     dataset.shapes, dataset.rows_cut, dataset.rows_without_targets, dataset.rows_skipped);
}

}  // namespace temper
