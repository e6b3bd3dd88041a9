#pragma once

#include "cli/arguments.h"
#include "options/image_options.h"

namespace temper::cli {

// "1024x768", or "1024" for a square.
CLI::Option* add_size(CLI::App* app, const char* name, const std::function<void(Size)>& set,
                      const char* help);

// The options that say how a folder of images is read.
void add_image_reading(CLI::App* app, ImageTrainOptions& options);
// Those, and the rest of what `train` takes for image models.
void add_image_training(CLI::App* app, ImageTrainOptions& options);

// The name of one of these options that the command was given, or an empty string.
std::string first_image_option(const CLI::App& command);

// Once every option has its value.
void complete_image_training(const CLI::App& command, ImageTrainOptions& options);

}  // namespace temper::cli
