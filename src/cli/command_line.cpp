// The grammar of the command line. CLI11 is slow to compile, so this is the only source that includes it.

#include "cli/command_line.h"

#include <fcntl.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <cmath>
#include <csignal>
#include <random>

#include "base/error.h"
#include "base/integers.h"
#include "base/interrupt.h"
#include "base/log.h"
#include "base/version.h"
#include "cli/commands.h"
#include "cli/job_reader.h"

namespace temper {
namespace {

using namespace cli;

constexpr int kFailureStatus = 1;
constexpr int kUsageStatus = 2;
constexpr double kMaxCount = 1e9;
constexpr double kMaxTokens = 1 << 24;

// CLI11's own ranges let NaN through, and its integers read "010" as octal.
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

// For a plain or an optional number.
template <class Number, class Target>
CLI::Option* add_bounded(CLI::App* app, const char* name, Target& target, double low, double high,
                         const char* help) {
  constexpr bool kWhole = std::is_integral_v<Number>;
  return app->add_option_function<Number>(
                name, [&target](const Number& value) { target = value; }, help)
      ->transform(between(low, high, kWhole))
      ->type_name(kWhole ? "N" : "X");
}

template <class Target>
CLI::Option* add_count(CLI::App* app, const char* name, Target& target, double low, double high,
                       const char* help) {
  return add_bounded<int64_t>(app, name, target, low, high, help);
}

template <class Target>
CLI::Option* add_real(CLI::App* app, const char* name, Target& target, double low, double high,
                      const char* help) {
  return add_bounded<double>(app, name, target, low, high, help);
}

// An unset shell variable must not mean "none".
std::string not_empty(const std::string& text) { return text.empty() ? "the value is empty" : ""; }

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

void add_memory(CLI::App* app, std::string& quantize, PlanOptions& plan) {
  app->add_option("--quantize", quantize,
                  "Keep the frozen projections in 4 or 8 bits (default: none, or as the run was trained)")
      ->check(CLI::IsMember({"none", "nf4", "int8"}));
  app->add_option_function<std::string>(
         "--memory-limit", [&plan](const std::string& text) { plan.memory_limit = parse_bytes(text); },
         "Plan for no more than this on the device (default: what is free)")
      ->type_name("SIZE");
}

void add_model_name(CLI::App* app, std::string& model) {
  app->add_option("MODEL", model, "A Hugging Face id, a model's folder or a run folder")->required();
}

void add_model(CLI::App* app, ModelOptions& options) {
  add_model_name(app, options.model);
  app->add_option("--adapter", options.adapter, "A LoRA adapter's folder, to apply to MODEL")
      ->check(not_empty)
      ->type_name("DIR");
  add_memory(app, options.quantize, options.plan);
  add_device(app, options.device);
}

void add_data(CLI::App* app, std::string& data, std::optional<int64_t>& max_length) {
  app->add_option("DATA", data, "A JSON Lines, JSON, CSV, TSV, Parquet or text file, or a folder")
      ->required();
  add_count(app, "--max-length", max_length, 2, kMaxTokens,
            "Cut rows at this many tokens (default: 2048, or the model's context)");
}

void add_reading(CLI::App* app, ReadOptions& read) {
  app->add_option("--columns", read.columns,
                  "Other names for the fields, as in prompt=question,completion=answer")
      ->check(not_empty)
      ->type_name("FIELD=COLUMN,...");
  app->add_option("--text-rows", read.text_rows, "What a row of plain text is (default: file)")
      ->check(CLI::IsMember({"file", "paragraph", "line"}));
  app->add_flag("--skip-bad-rows", read.skip_bad_rows, "Count and skip broken rows instead of stopping");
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

void add_train(CLI::App* app, TrainOptions& o) {
  add_model_name(app, o.model);
  add_data(app, o.data, o.max_length);
  add_reading(app, o.read);
  app->add_option("-o,--output", o.output, "The run folder to write (required, except for a dry run)")
      ->check(not_empty)
      ->type_name("RUN");
  app->get_option("MODEL")->description("A Hugging Face id, a model's folder, a run folder, or a JOB.yaml");
  app->get_option("DATA")->required(false);  // a job file may give it
  add_dry_run(app, o.dry_run);
  app->add_flag("--overwrite", o.overwrite, "Replace the run that is in that folder");
  app->add_flag("--resume", o.resume, "Continue that run from its checkpoint, if it has one");
  add_count(app, "--save-every", o.save_every, 0, kMaxCount,
            "Steps between checkpoints (default: five minutes' worth; 0 for only after an interrupt)");
  app->add_option("--adapter", o.adapter, "Start from this adapter instead of a new one")
      ->check(not_empty)
      ->type_name("DIR");
  CLI::Option* steps = add_count(app, "--steps", o.steps, 1, kMaxCount, "Optimiser steps");
  add_count(app, "--epochs", o.epochs, 1, 1e6, "Passes over the data (default: 3)")->excludes(steps);
  add_count(app, "--batch-size", o.batch_size, 1, kMaxCount,
            "Rows in each step (default: from the rows' mean length)");
  app->add_option("--valid", o.valid, "Held-out rows (default: 0.05, up to 256 rows; 0 for none)")
      ->check(not_empty)
      ->check([](const std::string& text) {
        double fraction = 0;
        const bool is_file = !CLI::detail::lexical_cast(text, fraction);
        return is_file || (fraction >= 0 && fraction < 1) ? "" : "a fraction must be at least 0 and below 1";
      })
      ->type_name("FILE|FRACTION");
  add_count(app, "--eval-every", o.eval_every, 0, kMaxCount,
            "Steps between held-out losses (default: up to ten times a run; 0 for only at the end)");
  app->add_flag("!--no-shuffle", o.shuffle, "Keep the rows in the file's order");
  add_seed(app, o.seed, "For the adapter's first values, the held-out rows and the order (default: 0)");
  add_count(app, "--rank", o.rank, 1, kMaxRank, "LoRA's rank (default: 16)");
  add_real(app, "--alpha", o.alpha, 1e-6, 1e6, "LoRA's update is scaled by alpha / rank (default: the rank)");
  add_real(app, "--lr", o.learning_rate, 0, 10, "The peak learning rate (default: 2e-4)");
  add_count(app, "--warmup", o.warmup, 0, kMaxCount,
            "Warm-up steps (default: a tenth of the steps, up to 100)");
  app->add_option("--schedule", o.schedule, "The decay after the warm-up (default: cosine)")
      ->check(CLI::IsMember({"cosine", "linear", "constant"}));

  add_real(app, "--weight-decay", o.optimizer.weight_decay, 0, 1e3, "AdamW's weight decay (default: 0)");
  add_real(app, "--max-grad-norm", o.optimizer.max_grad_norm, 0, 1e9,
           "Clip gradients to this norm (default: 1; 0 for never)");
  add_plan(app, o.plan, true);
  add_memory(app, o.quantize, o.plan);
  add_device(app, o.device);
}

CLI::Option* add_generation(CLI::App* app, GenerateOptions& o) {
  add_model(app, o.model);
  add_count(app, "-n,--max-tokens", o.max_tokens, 1, kMaxTokens,
            "The most tokens in an answer (default: 512)");
  add_real(app, "--temperature", o.sampling.temperature, 0, 100,
           "0 always takes the likeliest token (default: 0.7)");
  add_count(app, "--top-k", o.sampling.top_k, 0, kMaxCount,
            "Sample among this many tokens (default: 0, for all)");
  add_real(app, "--top-p", o.sampling.top_p, 0, 1,
           "Sample among the tokens that hold this probability (default: 0.95)");
  add_seed(app, o.sampling.seed, "For sampling (default: a new one each time)");
  return app->add_option_function<std::string>(
      "--system", [&o](const std::string& text) { o.system = text; }, "A system message");
}

void add_bench(CLI::App* app, BenchOptions& o) {
  app->add_option("MODEL", o.model.model, "A model, or a config.json, which gets random weights")->required();
  add_count(app, "--batch", o.batch, 1, 65536, "Sequences (default: 1)");
  add_count(app, "--seq", o.seq, 2, kMaxTokens, "Tokens in each sequence or prompt (default: 512)");
  add_count(app, "--warmup", o.warmup, 0, kMaxCount, "Rounds that are not timed (default: 3)");
  add_count(app, "--steps", o.steps, 1, kMaxCount, "Timed rounds, of which the median counts (default: 6)");
  add_seed(app, o.seed, "For the random weights and tokens (default: 0)");
  app->add_flag("--profile", o.profile, "Also print each op's time beside its limit");
  app->add_flag("--apple-shapes", o.model.device.apple_shapes,
                "Hold the portable kernels to Apple's block shapes and 32 KB");
  add_memory(app, o.model.quantize, o.model.plan);
  add_device(app, o.model.device);
}

// Last first, as CLI11 wants them. It would take the argument after "--name=" as that option's value.
std::vector<std::string> arguments_of(int argc, char** argv) {
  std::vector<std::string> arguments;
  for (int i = argc - 1; i > 0; --i) {
    std::string argument = argv[i];
    if (argument.starts_with("--") && argument.find('=') == argument.size() - 1) {
      arguments.emplace_back();
      argument.pop_back();
    }
    arguments.push_back(argument);
  }
  return arguments;
}

// Otherwise the first file to be opened would become a closed standard stream, and get its output.
void fill_closed_streams() {
  for (int stream = 0; stream <= STDERR_FILENO; ++stream) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
}

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", fmt::format("temper {}", version()));
    app_.require_subcommand(1);
    app_.add_flag("--json", json_before_, "Print the result as JSON");
    generation_.sampling.seed = std::random_device()();

    train_command_ = command(app_, "train", "Fine-tune a model with LoRA", run_train, train_);
    add_train(train_command_, train_);

    CLI::App* generate = command(app_, "generate", "Answer one prompt", run_generate, generation_);
    CLI::Option* system = add_generation(generate, generation_);
    generate
        ->add_option("-p,--prompt", generation_.prompt,
                     "The user's message, or with --raw the text to continue")
        ->required();
    generate->add_flag("--raw", generation_.raw, "Continue the text, without the chat template")
        ->excludes(system);

    CLI::App* chat = command(app_, "chat", "Talk to a model, a line at a time", run_chat, generation_);
    add_generation(chat, generation_);
    add_count(chat, "--context", generation_.context, 2, kMaxTokens,
              "Tokens to remember (default: the model's context, up to 8192)");

    CLI::App* eval = command(app_, "eval", "Measure a model's loss on a dataset", run_eval, data_);
    add_model(eval, data_.model);
    add_data(eval, data_.data, data_.max_length);
    add_reading(eval, data_.read);
    add_plan(eval, data_.model.plan, false);

    CLI::App* preview = command(app_, "preview", "Show rows as the model will see them", run_preview, data_);
    add_model_name(preview, data_.model.model);
    add_data(preview, data_.data, data_.max_length);
    add_reading(preview, data_.read);

    add_model_name(command(app_, "tokenize", "Print the token ids of standard input", run_tokenize, model_),
                   model_);
    add_device(command(app_, "devices", "List the devices, and why any cannot be used", run_devices, device_),
               device_);
    add_device(command(app_, "doctor", "Check every kernel on a device against the CPU", run_doctor, device_),
               device_);

    CLI::App* bench = app_.add_subcommand("bench", "Measure speed and memory")->require_subcommand(1);
    CLI::App* bench_train = command(*bench, "train", "Time training steps", run_bench_train, bench_);
    add_bench(bench_train, bench_);
    add_count(bench_train, "--rank", bench_.rank, 1, kMaxRank, "LoRA's rank (default: 16)");
    add_plan(bench_train, bench_.model.plan, true);
    add_dry_run(bench_train, bench_.dry_run);
    CLI::App* bench_generate =
        command(*bench, "generate", "Time a prompt and its answer", run_bench_generate, bench_);
    add_bench(bench_generate, bench_);
    add_count(bench_generate, "-n,--max-tokens", bench_.new_tokens, 1, kMaxTokens,
              "Tokens to generate (default: 128)");
  }

  int run(int argc, char** argv) {
    try {
      app_.parse(arguments_of(argc, argv));
      if (is_job_file(train_.model)) JobReader(*train_command_, train_.model).read();
      if (train_command_->parsed() && train_.data.empty()) throw CLI::RequiredError("DATA");
    } catch (const CLI::ParseError& error) {
      if (error.get_exit_code() == 0) return app_.exit(error);
      const std::vector<std::string> unknown = app_.remaining(true);
      inform("error: {}",
             unknown.empty() ? error.what() : fmt::format("unknown command or option '{}'", unknown.front()));
      log_line(lacks_command() ? app_.help() : "Run with --help to see the options.");
      return kUsageStatus;
    }
    return action_();
  }

 private:
  bool lacks_command() const {
    const CLI::App* app = &app_;
    while (!app->get_subcommands().empty()) app = app->get_subcommands().front();
    return app->get_require_subcommand_min() > 0;
  }

  template <class Options>
  CLI::App* command(CLI::App& parent, const char* name, const char* help,
                    int (*function)(const Options&, bool), const Options& options) {
    CLI::App* app = parent.add_subcommand(name, help);
    app->add_flag("--json", json_, "Print the result as JSON");
    app->callback([=, this, &options] {
      action_ = [=, this, &options] { return function(options, json_ || json_before_); };
    });
    return app;
  }

  CLI::App app_{"Fine-tunes and runs language models on Apple, AMD and NVIDIA GPUs, and on CPUs.", "temper"};
  CLI::App* train_command_ = nullptr;
  std::function<int()> action_;
  bool json_ = false;
  bool json_before_ = false;  // the command
  BenchOptions bench_;
  TrainOptions train_;
  GenerateOptions generation_;
  DataOptions data_;
  DeviceOptions device_;
  std::string model_;
};

}  // namespace

int run_command_line(int argc, char** argv) {
  fill_closed_streams();
  std::signal(SIGINT, [](int) { _exit(kInterruptedStatus); });
  std::signal(SIGXFSZ, SIG_IGN);  // a file beyond `ulimit -f` is then a write error like a full disk
  try {
    return CommandLine().run(argc, argv);
  } catch (const UsageError& error) {
    inform("error: {}", error.what());
    return kUsageStatus;
  } catch (const std::bad_alloc&) {
    log_line("error: out of memory");
  } catch (const std::runtime_error& error) {
    inform("error: {}", error.what());
  } catch (const std::exception& error) {
    inform("error: {} (this is a bug in Temper; please report it)", error.what());
  }
  return kFailureStatus;
}

}  // namespace temper
