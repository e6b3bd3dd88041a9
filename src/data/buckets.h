#pragma once

#include "formats/image/picture.h"

namespace temper {

// The size at which a picture is trained: one of a few shapes with up to resolution x resolution pixels, and
// on neither side larger than the picture. Its sides are multiples of `multiple`, which neither the picture's
// sides nor the resolution are below.
Size bucket_for(Size picture, int64_t resolution, int64_t multiple);

// The share of a picture that is cut off when it is scaled to cover `bucket`.
double cropped_share(Size picture, Size bucket);

}  // namespace temper
