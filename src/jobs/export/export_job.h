#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/strings.h"
#include "data/files/read_options.h"
#include "infer/text/sampling_settings.h"
#include "jobs/export/export_check.h"
#include "options/model_options.h"
#include "quant/type_choices.h"

namespace temper {

// `temper export`, as docs/export.md describes it.
struct ExportOptions : ModelOptions {
  std::string output;
  std::string format;
  std::string type;  // empty for the smallest floating-point type that keeps the tune
  std::optional<int64_t> context;
  SamplingSettings sampling;
  bool overwrite = false;
  int64_t shard_bytes = 5'000'000'000;

  bool check = true;
  std::string valid;
  std::optional<int64_t> max_length;
  ReadOptions read;

  void declare(OptionTable& table) {
    const auto add = table.section({"Export"});
    add("output", output, "The folder or GGUF file to write",
        {.letter = 'o', .placeholder = "PATH", .path = PathRole::kPath, .required = true});
    add("format", format, "A Hugging Face folder; a model or the adapter alone, as GGUF or for mlx-lm",
        {.choices = export_format_names(), .required = true});
    std::string types;
    for (const std::string& each : table.at("format").choices)
      types += (types.empty() ? "" : ". ") + each + ": " + export_type_names(each);
    add("type",
        OptionField::text([this](const std::string& name) { type = ascii_lower(name); },
                          [this] { return type; }),
        types, {.usual = "the first of these that keeps the tune"});
    add("context", context, "The context that a GGUF model states, or that an MLX folder's LongRoPE is for",
        {.range = {2, kMaxTokens}, .usual = "as much as llama.cpp or mlx-lm computes rightly"});
    add("overwrite", overwrite, "Replace the export that is there");
    add("no-check", OptionField::negation(check), "Do not reload or measure the export",
        {.excludes = {"valid"}});
    add("valid", valid, "Measure the export on these rows",
        {.placeholder = "FILE", .path = PathRole::kPath, .usual = "the run's own"});
    table.declare_needing("valid", [&] {
      add("max-length", max_length, "Cut those rows at this many tokens",
          {.range = {2, kMaxTokens}, .usual = "the model's context"});
      read.declare(table);
    });
    sampling.declare(table);
    ModelOptions::declare(table);
    table.at("quantize").help = "Round the base like this before the merge";
    table.at("quantize").usual = "none, unless that loses the tune";
  }
};

struct ExportResult {
  std::string type;
  std::string base_type;  // "none", or how the projections were quantised under the adapter
  std::vector<Path> files;
  int64_t bytes = 0;
  int64_t adapted_tensors = 0;
  std::optional<ExportCheck> check;
  std::string warning;  // if the export does not keep the tune
};

// Empty after an interrupt, which like an Error leaves nothing written.
std::optional<ExportResult> export_model(const ExportOptions& options);

}  // namespace temper
