#include "quant/type_choices.h"

#include "base/error.h"

namespace temper {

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
  if (format == "gguf-lora") return {named(kF32), named(kF16), named(kBF16)};
  std::vector<ExportType> types = format == "gguf" ? gguf_mixes() : std::vector<ExportType>();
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
