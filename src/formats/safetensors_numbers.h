#pragma once

#include "formats/safetensors.h"

namespace temper {

// As read_safetensors(), for small files of many makers. Tensors of F64, F8_E4M3, F8_E5M2 or of signed
// integers come as F32 copies.
TensorMap read_safetensors_as_numbers(const Path& file);

}  // namespace temper
