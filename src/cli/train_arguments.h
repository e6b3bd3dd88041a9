#pragma once

#include "cli/arguments.h"
#include "options/train_options.h"

namespace temper::cli {

void add_train(CLI::App* app, TrainOptions& options);

// After the arguments are parsed: reads the job file, if MODEL is one, and checks what is required.
void complete_train(CLI::App& command, TrainOptions& options);

}  // namespace temper::cli
