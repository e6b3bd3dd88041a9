#pragma once

#include "train/image_options.h"
#include "train/toolkit_section.h"

namespace temper::toolkit {

// A job's `sample`.
void read_samples(Section sample, ImageFamily family, ImageTrainOptions& options);

}  // namespace temper::toolkit
