#include "cli/arguments.h"

#include <fmt/format.h>

#include <cmath>

#include "text/files/text_config.h"

namespace temper::cli {
namespace {

// "6.2GiB", "8 GB" or "512M", in any letter case. A bare letter is binary, as in `free -h`.
int64_t parse_bytes(const std::string& text) {
  char* end = nullptr;
  const double number = std::strtod(text.c_str(), &end);
  const std::string unit = CLI::detail::to_lower(CLI::detail::trim_copy(end));
  const size_t power = unit.empty() ? std::string::npos : std::string_view("kmgt").find(unit.front());
  const std::string rest = unit.empty() ? "" : unit.substr(1);
  const double bytes = number * std::pow(rest == "b" ? 1000 : 1024, static_cast<double>(power + 1));
  if (power == std::string::npos || !(rest.empty() || rest == "b" || rest == "ib") ||
      !(bytes >= 1 && bytes < 0x1p60))
    throw CLI::ValidationError("--memory-limit", "wanted a size such as 8GiB or 500MB, got '" + text + "'");
  return static_cast<int64_t>(bytes);
}

}  // namespace

CLI::Validator between(double low, double high, bool whole) {
  return {[=](std::string& text) {
            char* end = nullptr;
            const double value = std::strtod(text.c_str(), &end);
            if (text.empty() || *end != '\0' || !(value >= low && value <= high) ||
                (whole && value != std::floor(value))) {
              return fmt::format("wanted a {} from {} to {}, got '{}'", whole ? "whole number" : "number",
                                 low, high, text);
            }
            if (whole) text = fmt::format("{:.0f}", value);
            return std::string();
          },
          ""};
}

std::string not_empty(const std::string& text) { return text.empty() ? "the value is empty" : ""; }

std::set<std::string> names_in(const std::string& text) {
  std::set<std::string> names;
  for (const std::string& name : CLI::detail::split(text, ',')) names.insert(CLI::detail::trim_copy(name));
  return names;
}

void add_seed(CLI::App* app, uint64_t& seed, const char* help) {
  add_count(app, "--seed", seed, 0, 0x1p53, help);
}

void add_device(CLI::App* app, DeviceOptions& device) {
  app->add_option("--device", device.device, "auto (default), cpu, metal, rocm[:N] or cuda[:N]")
      ->envname("TEMPER_DEVICE")
      ->check([](const std::string& name) {
        return is_device_name(name) ? ""
                                    : "wanted auto, cpu, metal, rocm[:N] or cuda[:N], got '" + name + "'";
      });
  add_count(app, "--threads", device.threads, 1, 1024, "CPU threads (default: one for each core)");
  app->add_flag("--portable", device.portable,
                "Use only the portable GPU kernels, as on Apple's and AMD's chips");
  app->add_flag("--allow-cpu-fallback", device.allow_cpu_fallback,
                "Go on, very slowly, if a GPU's matrix or attention kernels fail their self-check");
}

void add_memory(CLI::App* app, std::string& quantize, PlanOptions& plan,
                const std::vector<std::string>& types) {
  app->add_option("--quantize", quantize,
                  "Keep the frozen projections in 4 or 8 bits (default: none, or as the run was trained)")
      ->check(CLI::IsMember(types));
  app->add_option_function<std::string>(
         "--memory-limit", [&plan](const std::string& text) { plan.memory_limit = parse_bytes(text); },
         "Plan for no more than this on the device (default: what is free)")
      ->type_name("SIZE");
}

void add_model_name(CLI::App* app, std::string& model) {
  app->add_option("MODEL", model, "A Hugging Face id, a model's folder or a run folder")->required();
}

void add_data(CLI::App* app, std::string& data, std::optional<int64_t>& max_length) {
  app->add_option("DATA", data, "A JSON Lines, JSON, CSV, TSV, Parquet or text file, or a folder")
      ->required();
  add_count(app, "--max-length", max_length, 2, kMaxTokens,
            "Cut rows at this many tokens (default: the model's context)");
}

void add_reading(CLI::App* app, ReadOptions& read) {
  app->add_option("--columns", read.columns,
                  "Other names for the fields, as in prompt=email,completion=topic")
      ->check(not_empty)
      ->type_name("FIELD=COLUMN,...");
  app->add_option("--text-rows", read.text_rows, "What a row of plain text is (default: file)")
      ->check(CLI::IsMember({"file", "paragraph", "line"}));
  app->add_flag("--skip-bad-rows", read.skip_bad_rows, "Count and skip broken rows instead of stopping");
  app->add_option("--encoding", read.encoding, "Of the data, as iconv names it (default: UTF-8)")
      ->check(not_empty)
      ->type_name("NAME");
}

void add_text(CLI::App* app, TextOptions& text) {
  CLI::Option* system = app->add_option_function<std::string>(
      "--system", [&text](const std::string& message) { text.system = message; },
      "The system message of chats that have none (default: the one that the run's rows share)");
  app->add_flag("!--no-system", text.inherit_system, "Leave out the run's system message")->excludes(system);
  app->add_option_function<std::string>(
         "--thinking", [&text](const std::string& mode) { text.thinking = mode == "on"; },
         "Whether the model is asked to think first (default: as the run was trained, or the template's)")
      ->check(CLI::IsMember({"on", "off"}));
  app->add_option_function<std::string>(
         "--chat-template",
         [&text](const std::string& file) { text.chat_template = read_template_file(file); },
         "A Jinja template, in place of the run's or the model's")
      ->check(not_empty)
      ->type_name("FILE");
  app->add_option_function<std::string>(
         "--special-tokens", [&text](const std::string& names) { text.special_tokens = names_in(names); },
         "Special tokens that text may spell, such as labels (default: the run's; others stay text)")
      ->check(not_empty)
      ->type_name("TOKEN,...");
}

void add_plan(CLI::App* app, PlanOptions& plan, bool training) {
  add_count(app, "--micro-batch-tokens", plan.micro_batch_tokens, 2, kMaxTokens,
            "Tokens in each pass (default: what fits)");
  if (!training) return;
  const auto set = [&plan](const std::string& mode) {
    plan.recompute = mode == "auto" ? std::nullopt : std::optional(mode == "full");
  };
  app->add_option_function<std::string>("--recompute", set, "Recompute layers to save memory (default: auto)")
      ->check(CLI::IsMember({"auto", "none", "full"}));
  app->add_option_function<std::string>(
         "--optimizer", [&plan](const std::string& name) { plan.eight_bit_moments = name == "adamw8bit"; },
         "adamw8bit keeps the moments in a quarter of the memory (default: adamw)")
      ->check(CLI::IsMember({"adamw", "adamw8bit"}));
}

void add_dry_run(CLI::App* app, bool& dry_run) {
  app->add_flag("--dry-run", dry_run, "Print the plan and its memory, without loading weights");
}

}  // namespace temper::cli
