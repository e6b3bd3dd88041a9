#include "base/interrupt.h"
#include "base/json.h"
#include "base/log.h"
#include "cli/commands.h"
#include "jobs/export/export_job.h"

namespace temper::cli {
namespace {

Json export_summary(const ExportOptions& options, const ExportResult& result) {
  const std::optional<ExportCheck>& check = result.check;
  return {{"output", options.output},
          {"format", options.format},
          {"type", result.type},
          {"files", std::vector<std::string>(result.files.begin(), result.files.end())},
          {"bytes", result.bytes},
          {"base_quantize", result.base_type},
          {"adapted_tensors", result.adapted_tensors},
          {"rows", check ? check->rows : 0},
          {"tokens", check ? check->tokens : 0},
          {"base_loss", check ? Json(check->base) : Json()},
          {"adapter_loss", check ? or_null(check->with_adapter) : Json()},
          {"export_loss", check ? Json(check->exported) : Json()},
          {"gain_kept", check ? or_null(check->gain_kept()) : Json()},
          {"same_tokens", check ? Json(check->same_tokens()) : Json()},
          {"held_out", check ? Json(check->held_out) : Json()},
          {"degraded", !result.warning.empty()}};
}

void print_losses(const ExportCheck& check) {
  print(fmt::format("{}, over {} target tokens in {} rows:\n  base            {:.4f}\n",
                    check.held_out ? "Held-out loss" : "Loss on training rows, as too few were held out",
                    check.tokens, check.rows, check.base));
  if (check.with_adapter) print(fmt::format("  base + adapter  {:.4f}\n", *check.with_adapter));
  const std::optional<double> kept = check.gain_kept();
  print(fmt::format("  export          {:.4f}{}\n", check.exported,
                    kept ? fmt::format("  ({:.1f}% of the gain)", 100 * *kept) : ""));
  print(fmt::format("The likeliest token is the {}'s at {} of them ({:.1f}%)\n",
                    check.with_adapter ? "adapter" : "base", check.tokens - check.other_tokens,
                    100 * check.same_tokens()));
}

int run_export(const ExportOptions& options, bool json) {
  std::signal(SIGPIPE, SIG_IGN);  // which would leave the files half made
  const std::optional<ExportResult> result = export_model(options);
  if (!result) {
    inform("Interrupted: nothing is exported");
    return kInterruptedStatus;
  }
  if (json) {
    print_json(export_summary(options, *result));
  } else {
    print(fmt::format("Exported {} ({}, {}, {})\n", options.output, options.format, result->type,
                      format_bytes(result->bytes)));
    if (result->check) print_losses(*result->check);
  }
  if (!result->warning.empty()) warn("{}", result->warning);
  return 0;
}

}  // namespace

Command export_command() {
  return {"export", "Write a tuned model for Transformers, llama.cpp, Ollama or mlx-lm", run_export};
}

}  // namespace temper::cli
