#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "backend/devices/devices.h"
#include "data/read_options.h"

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
  int64_t epochs = 3;  // unless `steps` is given
  std::optional<int64_t> batch_size;
  std::optional<int64_t> max_length;
  ReadOptions read;
  std::string valid;  // a file or a fraction
  bool shuffle = true;
  uint64_t seed = 0;

  std::optional<int64_t> rank;
  std::optional<double> alpha;
  double learning_rate = 2e-4;
  std::optional<int64_t> warmup;
  std::string schedule = "cosine";
  OptimizerOptions optimizer;

  std::string quantize;  // as the flag gives it; empty for the default
  PlanOptions plan;
  DeviceOptions device;
};

constexpr int64_t kDefaultRank = 16;

}  // namespace temper
