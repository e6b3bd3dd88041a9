#pragma once

#include <string>

#include "backend/devices/devices.h"
#include "base/option.h"
#include "plan/plan.h"
#include "quant/type_choices.h"
#include "text/chat/text_options.h"

// The options of every command that loads a model.
namespace temper {

inline void declare_model_name(OptionTable& table, std::string& model) {
  table.section({"Model", {}, Recorded::kNo, Shown::kOffPage})(
      "model", model, "A Hugging Face id, a model's folder or a run folder",
      {.path = PathRole::kPathOrId,
       .positional = true,
       .required = true,
       .aliases = {"base-model", "model-name-or-path"}});
}

inline void declare_quantize(OptionTable& table, std::string& quantize) {
  table.section({"Memory"})("quantize", quantize, "Keep the frozen projections quantised",
                            {.choices = quantize_names(),
                             .usual = "none, or as the run was trained",
                             .aliases = {"load-in-4bit", "load-in-8bit"},
                             .shown = Shown::kFirst,
                             .key = "/base/quantize",
                             .label = "Base weights"});
}

// A language model with its adapter, its way with text, and where it runs.
struct ModelOptions {
  std::string model;
  std::string adapter;
  std::string quantize;  // empty for the default
  TextOptions text;
  PlanOptions plan;
  DeviceOptions device;

  void declare(OptionTable& table, Task task = Task::kGenerate) {
    table.section({"Model"})("adapter", adapter, "A LoRA adapter's folder, to apply to MODEL",
                             {.placeholder = "DIR", .path = PathRole::kPath});
    text.declare(table);
    declare_base(table, task);
  }

  // For commands that have adapters of their own kind, or none.
  void declare_base(OptionTable& table, Task task = Task::kGenerate) {
    declare_model_name(table, model);
    declare_quantize(table, quantize);
    plan.declare(table, task);
    device.declare(table);
  }
};

// DATA and --max-length, after MODEL.
inline void declare_data(OptionTable& table, std::string& data, std::optional<int64_t>& max_length) {
  const auto add = table.section({"Data", {}, Recorded::kInherited});
  add("data", data, "A JSON Lines, JSON, CSV, TSV, Parquet or text file, or a folder",
      {.path = PathRole::kPath,
       .positional = true,
       .required = true,
       .aliases = {"dataset"},
       .recorded = Recorded::kNo,
       .shown = Shown::kOffPage});
  add("max-length", max_length, "Cut rows at this many tokens",
      {.range = {2, kMaxTokens}, .usual = "the model's context", .aliases = {"sequence-len"}});
}

}  // namespace temper
