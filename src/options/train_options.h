#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "backend/devices/devices.h"
#include "base/json_fwd.h"
#include "data/files/read_options.h"
#include "options/image_options.h"
#include "text/chat/text_options.h"
#include "train/trainer.h"

namespace temper {

// `temper train`, as docs/training.md describes it. What is left empty has a default that depends on the
// model or the data.
struct TrainOptions {
  std::string model;
  std::string data;
  std::string output;
  std::string adapter;  // to start from
  bool overwrite = false;
  bool resume = false;
  bool dry_run = false;

  std::optional<int64_t> save_every;  // steps; 0 for only after an interrupt
  double save_seconds = 300;          // unless `save_every` is given
  std::optional<int64_t> eval_every;  // steps; 0 for only before and after

  std::optional<int64_t> steps;
  std::optional<int64_t> epochs;  // unless `steps` is given
  std::optional<int64_t> batch_size;
  std::optional<int64_t> max_length;
  bool allow_cut_rows = false;  // go on although `max_length` loses over a tenth of the targets
  ReadOptions read;
  TextOptions text;
  std::string valid;  // a file or a fraction
  bool shuffle = true;
  uint64_t seed = 0;

  std::optional<int64_t> rank;
  std::optional<double> alpha;
  bool rslora = false;
  std::optional<double> dropout;
  std::set<std::string> target_modules;  // empty for all
  bool train_embeddings = false;
  bool allow_untrained_tokens = false;
  std::optional<double> learning_rate;
  std::optional<int64_t> warmup;
  std::string schedule;
  OptimizerOptions optimizer;
  ImageTrainOptions image;

  std::string quantize;  // as the flag gives it; empty for the default
  PlanOptions plan;
  DeviceOptions device;
  Ranks* ranks = &Ranks::alone();

  // No flag sets these: a run that is resumed has them from its record.
  bool from_record = false;
  std::optional<int64_t> piece_length;  // of plain text, where that is not `max_length`
  bool group_equal_rows = true;         // on one side of the split

  std::function<void(const Json&)> on_step;  // gets each line of metrics.jsonl, once it is written
};

constexpr int64_t kDefaultRank = 16;

using DeviceOpener = std::function<std::unique_ptr<Backend>(const DeviceOptions&)>;

}  // namespace temper
