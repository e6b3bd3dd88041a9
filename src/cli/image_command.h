#pragma once

#include "cli/commands.h"
#include "jobs/image_job.h"

namespace temper::cli {

struct ImageOptions {
  ModelOptions model;
  std::vector<std::string> adapters;  // each perhaps with ":STRENGTH"
  std::string output;
  SampleOptions sample;
  int64_t count = 1;
  std::optional<int64_t> max_length;
  bool overwrite = false;
  bool skip_text_lora = false;
};

int run_image(const ImageOptions& options, bool json);

}  // namespace temper::cli
