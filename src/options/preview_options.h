#pragma once

#include "data/files/read_options.h"
#include "options/image_options.h"
#include "options/model_options.h"

namespace temper {

// `temper preview`: those of `train`'s options that decide what the model sees.
struct PreviewOptions {
  std::string model;
  std::string data;
  std::optional<int64_t> max_length;
  ReadOptions read;
  TextOptions text;
  ImageTrainOptions image;

  void declare(OptionTable& table) {
    declare_model_name(table, model);
    declare_data(table, data, max_length);
    read.declare(table);
    text.declare(table);
    image.declare_reading(table);
  }
};

}  // namespace temper
