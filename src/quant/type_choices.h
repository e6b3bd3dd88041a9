#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "quant/dtype.h"

// Lists of types from kTypeTraits, such as those that users may name.
namespace temper {

// In the table's order: types_where(is_quantized).
std::vector<DType> types_where(bool (*predicate)(DType));

// The values of --quantize besides "none", each with its `name` and `quantize_label`.
std::vector<TypeTraits> quantize_choices();
// "none" and then the names of quantize_choices().
std::vector<std::string> quantize_names();
// Nothing for "none", or any other name that --quantize lacks.
std::optional<DType> quantize_choice(std::string_view name);
// The type as --quantize has it, or else its own name. "none" for no type.
std::string quantization_name(std::optional<DType> type);

// A value of `export --format`.
struct ExportFormat {
  std::string_view name;
  bool is_folder;   // or else a GGUF file
  bool is_adapter;  // or else the whole model

  bool is_mlx() const { return name.starts_with("mlx"); }
};

std::vector<std::string> export_format_names();
// A name that is not among those is a UsageError.
ExportFormat export_format(std::string_view name);

// A value of `export --type`.
struct ExportType {
  std::string_view name;
  DType type;  // of most matrices
};

// The quantised kinds of GGUF file that can be written, such as q4_k_m.
std::vector<ExportType> gguf_mixes();
// For one of export_format_names(). The first is the usual default. MLX's quantised types have scales of bf16
// here.
std::vector<ExportType> export_types(std::string_view format);
// Their names: "f32, f16, bf16".
std::string export_type_names(std::string_view format);
// `name` is empty for the format's usual default. One that the format lacks is a UsageError.
ExportType export_type(std::string_view format, std::string_view name);

}  // namespace temper
