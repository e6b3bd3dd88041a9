#pragma once

#include <optional>
#include <string>

#include "base/json_fwd.h"
#include "base/stopwatch.h"
#include "infer/text/sampling_settings.h"
#include "models/language/files/model_source.h"
#include "options/train_options.h"

// Each command's options, and the function that runs it and returns the exit status. docs/commands.md
// describes them.
namespace temper::cli {

struct ModelOptions {
  std::string model;
  std::string adapter;
  std::string quantize;  // empty for the default
  TextOptions text;
  PlanOptions plan;
  DeviceOptions device;
};

struct GenerateOptions {
  ModelOptions model;
  std::string prompt;
  bool raw = false;
  std::optional<int64_t> max_tokens;
  std::optional<int64_t> context;  // chat only
  SamplingSettings settings;       // the flags
  SamplingOptions sampling;        // the seed, and once the model is found its own settings
  std::vector<std::string> stop;
};

struct DataOptions {
  ModelOptions model;
  std::string data;
  std::optional<int64_t> max_length;
  ReadOptions read;
  ImageTrainOptions image;  // preview only
};

struct BenchOptions {
  ModelOptions model;
  int64_t batch = 1;
  int64_t seq = 512;
  int64_t rank = kDefaultRank;
  std::optional<int64_t> resolution;
  int64_t new_tokens = 128;
  int64_t warmup = 3;
  int64_t steps = 6;
  uint64_t seed = 0;
  bool dry_run = false;
  bool profile = false;
  Stopwatch since_start;
};

int run_train(const TrainOptions& options, bool json);
int run_eval(const DataOptions& options, bool json);
int run_generate(const GenerateOptions& options, bool json);
int run_chat(const GenerateOptions& options, bool json);
int run_preview(const DataOptions& options, bool json);
int run_tokenize(const std::string& model, bool json);
int run_devices(const DeviceOptions& options, bool json);
int run_doctor(const DeviceOptions& options, bool json);
int run_bench_train(const BenchOptions& options, bool json);
int run_bench_generate(const BenchOptions& options, bool json);

// The plan's options, with --quantize resolved.
PlanOptions plan_options(const ModelOptions& options, const ModelSource& source, const ModelSpec& model);

// What --dry-run prints.
void print_plan(const Plan& plan, const Backend& backend, bool json);

// To standard output, at once. A failure to write is an Error.
void print(std::string_view text);
void print_json(const Json& value);

}  // namespace temper::cli
