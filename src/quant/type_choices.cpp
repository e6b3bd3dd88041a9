#include "quant/type_choices.h"

#include <fmt/ranges.h>

#include "base/error.h"
#include "quant/affine.h"

namespace temper {
namespace {

constexpr auto kExportFormats = std::to_array<ExportFormat>({{"merged", true, false},
                                                             {"gguf", false, false},
                                                             {"gguf-lora", false, true},
                                                             {"mlx", true, false},
                                                             {"mlx-lora", true, true}});

// In groups of 64, which is MLX's default.
std::vector<ExportType> mlx_export_types() {
  const auto of = [](int bits) { return mlx_type_for({bits, 64, DType::kBF16}).value(); };
  return {{"q8", of(8)}, {"q6", of(6)}, {"q5", of(5)}, {"q4", of(4)}, {"q3", of(3)}, {"q2", of(2)}};
}

}  // namespace

std::vector<DType> types_where(bool (*predicate)(DType)) {
  std::vector<DType> types;
  for (const TypeTraits& row : kTypeTraits) {
    if (predicate(row.type)) types.push_back(row.type);
  }
  return types;
}

std::vector<TypeTraits> quantize_choices() {
  std::vector<TypeTraits> choices(kTypeTraits.begin(), kTypeTraits.end());
  std::erase_if(choices, [](const TypeTraits& row) { return row.quantize_label.empty(); });
  return choices;
}

std::vector<std::string> quantize_names() {
  std::vector<std::string> names{"none"};
  for (const TypeTraits& row : quantize_choices()) names.emplace_back(row.name);
  return names;
}

std::optional<DType> quantize_choice(std::string_view name) {
  for (const TypeTraits& row : quantize_choices()) {
    if (row.name == name) return row.type;
  }
  return std::nullopt;
}

std::string quantization_name(std::optional<DType> type) {
  // To users, NF4 is one type however its scales are stored.
  return std::string(type ? name_of(type == DType::kNF4Single ? DType::kNF4 : *type) : "none");
}

std::vector<std::string> export_format_names() {
  std::vector<std::string> names;
  names.reserve(kExportFormats.size());
  for (const ExportFormat& format : kExportFormats) names.emplace_back(format.name);
  return names;
}

ExportFormat export_format(std::string_view name) {
  for (const ExportFormat& format : kExportFormats) {
    if (format.name == name) return format;
  }
  throw UsageError(
      fmt::format("--format {}: the formats are {}", name, fmt::join(export_format_names(), ", ")));
}

std::vector<ExportType> gguf_mixes() {
  std::vector<ExportType> mixes;
  for (const TypeTraits& row : kTypeTraits) {
    if (is_quantized(row.type) && !row.gguf_file.name.empty())
      mixes.push_back({row.gguf_file.name, row.type});
  }
  return mixes;
}

std::vector<ExportType> export_types(std::string_view format) {
  using enum DType;
  const auto named = [](DType type) { return ExportType{name_of(type), type}; };
  if (export_format(format).is_adapter) return {named(kF32), named(kF16), named(kBF16)};
  std::vector<ExportType> types = format == "gguf" ? gguf_mixes() : std::vector<ExportType>();
  if (format == "mlx") types = mlx_export_types();
  for (const TypeTraits& row : kTypeTraits) {
    if (format == "merged" && row.merged_export) types.push_back(named(row.type));
  }
  types.insert(types.begin(), {named(kF16), named(kBF16), named(kF32)});
  return types;
}

std::string export_type_names(std::string_view format) {
  std::string names;
  for (const ExportType& type : export_types(format))
    names.append(names.empty() ? "" : ", ").append(type.name);
  return names;
}

ExportType export_type(std::string_view format, std::string_view name) {
  for (const ExportType& type : export_types(format)) {
    if (name.empty() || name == type.name) return type;
  }
  throw UsageError(
      fmt::format("--type {}: --format {} has the types {}", name, format, export_type_names(format)));
}

}  // namespace temper
