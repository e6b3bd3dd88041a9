#pragma once

#include "options/ai_toolkit/toolkit_section.h"
#include "options/image_options.h"

namespace temper::toolkit {

// A job's `sample`.
void read_samples(Section sample, const ImageFamily* family, ImageTrainOptions& options);

}  // namespace temper::toolkit
