#pragma once

#include <map>
#include <optional>
#include <string>

#include "base/json_fields.h"
#include "formats/safetensors.h"

// Folders that MLX saved. A quantised module of shape [..., in] has these tensors:
//
//   weight  u32 [..., in * bits / 32]  each row's codes as one run of bits, with the lowest first
//   scales  [..., in / group_size]     floats, or in the mode "mxfp4" exponents of u8
//   biases  the same, in the mode "affine", where a value is scale * code + bias
namespace temper {

constexpr std::string_view kMlxNote = "mlx";  // the "format" in the metadata of its safetensors files

struct MlxPacking {
  int64_t bits = 0;
  int64_t group_size = 0;
};

// config.json's "quantization".
struct MlxQuantization {
  MlxPacking usual;
  std::map<std::string, MlxPacking> of_modules;  // by their names in the checkpoint
};

// Nothing if config.json lacks that object. A mode or a size that Temper does not read is an Error.
std::optional<MlxQuantization> read_mlx_quantization(const JsonFields& config);

// Gives the `weight` of each quantised module the shape [..., in / 32, bits], as the folder's config.json
// says. After that, tensors may be renamed, since their shapes tell all.
void shape_mlx_codes(TensorMap& tensors, const Path& folder);

// Whether MLX saved the folder's weights, quantised or not. Its families rename and alter some tensors.
bool is_mlx_checkpoint(const Path& folder);

}  // namespace temper
