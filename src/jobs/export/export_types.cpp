#include "jobs/export/export_types.h"

#include <fmt/ranges.h>

#include <map>
#include <vector>

#include "base/error.h"

namespace temper {

ExportType export_type(const std::string& format, const std::string& name) {
  using enum DType;
  const ExportType f32{"f32", kF32, {}, 0};
  const ExportType f16{"f16", kF16, {}, 1};
  const ExportType bf16{"bf16", kBF16, {}, 32};
  // The first of each is its usual default.
  const std::map<std::string, std::vector<ExportType>> types{{"merged", {f16, bf16, f32, {"nf4", kNF4}}},
                                                             {"gguf",
                                                              {f16,
                                                               bf16,
                                                               f32,
                                                               {"q8_0", kQ80, GgufMix::kQ80, 7},
                                                               {"q4_0", kQ40, GgufMix::kQ40, 2},
                                                               {"q4_k_m", kQ4K, GgufMix::kQ4KM, 15}}},
                                                             {"gguf-lora", {f32, f16, bf16}}};
  std::vector<std::string_view> known;
  for (const ExportType& type : types.at(format)) {
    if (name.empty() || name == type.name) return type;
    known.push_back(type.name);
  }
  throw UsageError(
      fmt::format("--type {}: --format {} has the types {}", name, format, fmt::join(known, ", ")));
}

}  // namespace temper
