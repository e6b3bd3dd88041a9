#pragma once

#include "formats/image/image.h"

namespace temper {

// The size at which an image is trained: one of a few shapes with up to resolution x resolution pixels, and
// on neither side larger than the image. Its sides are multiples of `multiple`, which neither the image's
// sides nor the resolution are below.
Size bucket_for(Size image, int64_t resolution, int64_t multiple);

// The share of an image that is cut off when it is scaled to cover `bucket`.
double cropped_share(Size image, Size bucket);

}  // namespace temper
