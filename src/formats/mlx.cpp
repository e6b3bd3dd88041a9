#include "formats/mlx.h"

#include <fmt/ranges.h>

#include "base/error.h"
#include "base/json.h"
#include "formats/checkpoint.h"
#include "quant/affine.h"

namespace temper {
namespace {

// What is left out has MLX's default for the mode, even in a module's own settings.
MlxPacking read_mlx_packing(const JsonFields& fields) {
  const std::string mode = fields.text("mode", "affine");
  const bool is_mxfp4 = mode == "mxfp4";
  if (mode != "affine" && !is_mxfp4)
    fields.reject("mode", "\"affine\" or \"mxfp4\", which are those that Temper reads");
  const MlxPacking packing{fields.count("bits", 4), fields.count("group_size", is_mxfp4 ? 32 : 64)};
  const int bits = static_cast<int>(packing.bits), group = static_cast<int>(packing.group_size);
  if (is_mxfp4 ? bits != 4 : !mlx_type_for({bits, 64}))
    fields.reject("bits", is_mxfp4 ? "4" : "2, 3, 4, 5, 6 or 8");
  if (is_mxfp4 ? group != 32 : !mlx_type_for({4, group}))
    fields.reject("group_size", is_mxfp4 ? "32" : "32, 64 or 128");
  return packing;
}

}  // namespace

std::optional<MlxQuantization> read_mlx_quantization(const JsonFields& config) {
  const Json* settings = config.find("quantization");
  if (settings == nullptr || !settings->is_object()) return std::nullopt;
  const JsonFields fields = config.section("quantization");
  MlxQuantization quantization{read_mlx_packing(fields)};
  // True and false add nothing to what the tensors show.
  for (const auto& [module, value] : settings->items()) {
    if (value.is_object())
      quantization.of_modules[module] =
          read_mlx_packing(JsonFields(value, config.source(), "quantization." + module + "."));
  }
  return quantization;
}

void shape_mlx_codes(TensorMap& tensors, const Path& folder) {
  constexpr std::string_view kLeaf = ".weight";
  const Path config = folder / "config.json";
  std::optional<MlxQuantization> quantization;
  for (auto& [name, codes] : tensors) {
    if (codes.type != DType::kU32 || !name.ends_with(kLeaf) || codes.shape.empty()) continue;
    if (!quantization) quantization = read_mlx_quantization(JsonFields(config));
    if (!quantization)
      fail("{}: \"quantization\" is missing, but the tensor {:?} holds packed codes", config, name);
    const std::string module = name.substr(0, name.size() - kLeaf.size());
    const auto own = quantization->of_modules.find(module);
    const auto [bits, group_size] = own != quantization->of_modules.end() ? own->second : quantization->usual;
    const auto scales = tensors.find(module + ".scales");
    if (scales == tensors.end()) fail("{}: the tensor {:?} is missing", folder, module + ".scales");
    const int64_t group_words = bits * group_size / 32, words = codes.shape.back();
    const std::vector<int64_t>& groups = scales->second.shape;
    if (words % group_words != 0 || groups.empty() || groups.back() != words / group_words) {
      fail(
          "{}: the tensor {:?} of shape {}, with scales of shape {}, is not of {} bits in groups of {} as "
          "config.json says",
          folder, name, codes.shape, groups, bits, group_size);
    }
    codes.shape.back() /= bits;
    codes.shape.push_back(bits);
  }
}

bool is_mlx_checkpoint(const Path& folder) {
  const Path config = folder / "config.json";
  if (is_present(config) && read_mlx_quantization(JsonFields(config))) return true;
  Path file = folder / kWeightsFile;
  if (!is_present(file) && is_present(folder / kWeightsIndexFile))
    file = folder / *shards_of(folder / kWeightsIndexFile).begin();
  return is_present(file) && read_safetensors_note(file, "format") == kMlxNote;
}

}  // namespace temper
