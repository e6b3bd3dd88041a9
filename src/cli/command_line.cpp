// The commands, and the grammar of all but `train`.

#include "cli/command_line.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <random>

#include "base/error_json.h"
#include "base/interrupt.h"
#include "base/log.h"
#include "base/version.h"
#include "cli/arguments.h"
#include "cli/commands.h"
#include "cli/export_command.h"
#include "cli/image_arguments.h"
#include "cli/image_command.h"
#include "cli/piped.h"
#include "cli/serve_command.h"
#include "cli/train_arguments.h"

namespace temper {
namespace {

using namespace cli;

constexpr int kFailureStatus = 1;
constexpr int kUsageStatus = 2;

void add_sampling(CLI::App* app, SamplingSettings& settings) {
  add_real(app, "--temperature", settings.temperature, 0, 100,
           "0 always takes the likeliest token (default: the model's, or 0.7)");
  add_count(app, "--top-k", settings.top_k, 0, kMaxCount,
            "Sample among this many tokens (default: the model's, or 0, for all)");
  add_real(app, "--top-p", settings.top_p, 0, 1,
           "Sample among the tokens that hold this probability (default: the model's, or 0.95)");
  add_real(app, "--min-p", settings.min_p, 0, 1,
           "Leave out tokens less likely than this share of the likeliest (default: the model's, or 0)");
  add_real(app, "--repetition-penalty", settings.repetition_penalty, 0.01, 100,
           "Above 1, makes the tokens so far less likely (default: the model's, or 1)");
}

void add_generation(CLI::App* app, GenerateOptions& o) {
  add_model(app, o.model);
  add_count(app, "-n,--max-tokens", o.max_tokens, 1, kMaxTokens,
            "The most tokens in an answer (default: 512)");
  add_sampling(app, o.settings);
  app->add_option("--stop", o.stop, "End the answer before this text; may be given several times")
      ->allow_extra_args(false)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
      ->check([](const std::string& text) { return text.empty() ? "the text is empty" : ""; });
  add_seed(app, o.sampling.seed, "For sampling (default: a new one each time)");
}

void add_export(CLI::App* app, ExportOptions& o) {
  add_model(app, o);
  app->get_option("--quantize")
      ->description("Round the base like this before the merge (default: none, unless that loses the tune)");
  app->add_option("-o,--output", o.output, "The folder or GGUF file to write")
      ->required()
      ->check(not_empty)
      ->type_name("PATH");
  app->add_option("--format", o.format, "A Hugging Face folder, a GGUF model, or the adapter alone as GGUF")
      ->required()
      ->check(CLI::IsMember({"merged", "gguf", "gguf-lora"}));
  app->add_option(
         "--type", o.type,
         "merged: f16, bf16, f32, nf4. gguf: f16, bf16, f32, q8_0, q4_0, q4_k_m. gguf-lora: f32, f16, bf16 "
         "(default: the first of these that keeps the tune)")
      ->transform([](const std::string& name) { return CLI::detail::to_lower(name); })
      ->check(not_empty);
  add_count(app, "--context", o.context, 2, kMaxTokens,
            "The context that a GGUF model states (default: as much as llama.cpp computes rightly)");
  app->add_flag("--overwrite", o.overwrite, "Replace the export that is there");
  add_sampling(app, o.sampling);
  CLI::Option* valid =
      app->add_option("--valid", o.valid, "Measure the export on these rows (default: the run's own)")
          ->check(not_empty)
          ->type_name("FILE");
  add_count(app, "--max-length", o.max_length, 2, kMaxTokens,
            "Cut those rows at this many tokens (default: the model's context)");
  add_reading(app, o.read);
  for (const char* name : {"--max-length", "--columns", "--text-rows", "--skip-bad-rows", "--encoding"})
    app->get_option(name)->needs(valid);
  app->add_flag("!--no-check", o.check, "Do not reload or measure the export")->excludes(valid);
}

void add_serve(CLI::App* app, ServeOptions& o) {
  add_model_name(app, o.model.model);
  app->add_option("--adapter", o.adapters, "Also serve this adapter, to requests whose model is NAME")
      ->allow_extra_args(false)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
      ->check(not_empty)
      ->type_name("NAME=DIR");
  app->add_option("--host", o.http.host, "The address to listen on (default: 127.0.0.1; others need a key)")
      ->check(not_empty)
      ->type_name("ADDRESS");
  add_count(app, "--port", o.http.port, 0, 65535, "0 picks a free one (default: 8080)");
  app->add_option("--api-key", o.api_key, "Serve only requests that bring this key")
      ->envname("TEMPER_API_KEY")
      ->check(not_empty)
      ->type_name("KEY");
  add_count(app, "--context", o.context, 2, kMaxTokens,
            "Tokens of a prompt and its answer (default: the model's context, up to 8192)");
  add_count(app, "--streams", o.streams, 1, 1024, "Answers to generate side by side (default: 32)");
  add_count(app, "--kv-tokens", o.cache_tokens, 2, kMaxTokens,
            "The KV cache that they share (default: from the free memory)");
  add_count(app, "--max-queue", o.max_queue, 0, 4096, "Answers that may wait for their turn (default: 256)");
  add_text(app, o.model.text);
  add_memory(app, o.model.quantize, o.model.plan);
  CLI::Option* model = app->get_option("MODEL")->required(false)->check(not_empty);
  for (const char* name :
       {"--adapter", "--context", "--streams", "--kv-tokens", "--max-queue", "--quantize", "--memory-limit"})
    app->get_option(name)->needs(model);
  app->add_option("--workspace", o.workspace,
                  "The only folder that the page reads and writes (default: runs)")
      ->check(not_empty)
      ->type_name("DIR");
  app->add_option("--allow-host", o.host_names, "With a key, also serve the page under this name")
      ->allow_extra_args(false)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
      ->check(not_empty)
      ->type_name("NAME");
  app->add_flag("--for-page", o.for_page)->group("");
  add_device(app, o.model.device);
}

void add_image(CLI::App* app, ImageOptions& o) {
  add_model_name(app, o.model.model);
  app->add_option("-p,--prompt", o.sample.prompt, "What the image is to show")->required();
  app->add_option("-o,--output", o.output, "The file to write")->required()->type_name("PNG");
  app->add_flag("--overwrite", o.overwrite, "Replace the file that is there");
  app->add_option("--adapter", o.adapters,
                  "A LoRA's file, folder or id, to apply to MODEL; may be given several times")
      ->allow_extra_args(false)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
      ->check(not_empty)
      ->type_name("LORA[:STRENGTH]");
  app->add_flag("--skip-text-lora", o.skip_text_lora, "Leave out what a LoRA has for the text encoders");
  add_size(app, "--size", [&o](Size size) { o.sample.size = size; }, "In pixels (default: 1024x1024)");
  add_count(app, "--steps", o.sample.steps, 1, kMaxSampleSteps,
            "Denoising steps (default: the model's usual)");
  add_real(app, "--guidance", o.sample.guidance, 0, kMaxGuidance,
           "As diffusers' guidance_scale (default: the model's usual)");
  app->add_option("--negative-prompt", o.sample.negative_prompt, "What guidance steers away from");
  add_seed(app, o.sample.seed, "For the noise (default: a new one each time)");
  add_count(app, "--count", o.count, 1, 10000, "Images to make, with seeds in a row (default: 1)");
  add_count(app, "--max-length", o.max_length, 2, 2048,
            "Tokens of the prompt (default: 512; for FLUX.1 schnell, 256)");
  add_memory(app, o.model.quantize, o.model.plan);
  add_device(app, o.model.device);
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
  add_memory(app, o.model.quantize, o.model.plan, {"none", "nf4", "int8", "q8_0", "q4_0", "q4_k_m"});
  add_device(app, o.model.device);
}

// Last first, as CLI11 wants them. It would take the argument after "--name=" as that option's value.
std::vector<std::string> arguments_of(const std::vector<std::string>& argv) {
  std::vector<std::string> arguments;
  for (auto i = std::ssize(argv) - 1; i > 0; --i) {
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

// Returns the exit status.
int report_failure(const Error& error) {
  log_line(error.what(), LogLevel::kError);
  std::fputs(failure_output(error).c_str(), stdout);
  return error.code() == ErrorCode::kUsage ? kUsageStatus : kFailureStatus;
}

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", fmt::format("temper {}", version()));
    app_.require_subcommand(1);
    app_.add_flag("--json", json_before_, "Print the result as JSON");
    app_.add_flag("--piped", piped_)->group("");
    image_.sample.seed = generation_.sampling.seed = std::random_device()();

    train_command_ = command(app_, "train", "Fine-tune a model with LoRA", run_train, train_);
    add_train(train_command_, train_);

    CLI::App* generate = command(app_, "generate", "Answer one prompt", run_generate, generation_);
    add_generation(generate, generation_);
    generate
        ->add_option("-p,--prompt", generation_.prompt,
                     "The user's message, or with --raw the text to continue")
        ->required();
    generate->add_flag("--raw", generation_.raw, "Continue the text, without the chat template")
        ->excludes("--system", "--thinking", "--chat-template");

    CLI::App* chat = command(app_, "chat", "Talk to a model, a line at a time", run_chat, generation_);
    add_generation(chat, generation_);
    add_count(chat, "--context", generation_.context, 2, kMaxTokens,
              "Tokens to remember (default: the model's context, up to 8192)");

    add_image(command(app_, "image", "Make an image with Z-Image or FLUX.1", run_image, image_), image_);
    add_export(command(app_, "export", "Write a tuned model for Transformers, llama.cpp or Ollama",
                       run_export, export_),
               export_);
    add_serve(command(app_, "serve", "Serve the web page, and OpenAI's API for a model", run_serve, serve_),
              serve_);

    CLI::App* eval = command(app_, "eval", "Measure a model's loss on a dataset", run_eval, data_);
    add_model(eval, data_.model);
    add_data(eval, data_.data, data_.max_length);
    add_reading(eval, data_.read);
    add_plan(eval, data_.model.plan, false);

    CLI::App* preview =
        command(app_, "preview", "Show rows or images as the model will see them", run_preview, data_);
    add_model_name(preview, data_.model.model);
    add_data(preview, data_.data, data_.max_length);
    add_reading(preview, data_.read);
    add_text(preview, data_.model.text);
    add_image_reading(preview, data_.image);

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
    add_count(bench_train, "--resolution", bench_.resolution, kMinImageSide, kMaxImageSide,
              "For an image model, an image's side (default: 1024); --seq is its caption's tokens");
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
      app_.parse(arguments_of({argv, argv + argc}));
      if (train_command_->parsed()) complete_train(*train_command_, train_);
      data_.image.first_given = first_image_option(*app_.get_subcommand("preview"));
    } catch (const CLI::ParseError& error) {
      if (error.get_exit_code() == 0) return app_.exit(error);
      std::vector<std::string> unknown = app_.remaining(true);
      std::erase(unknown, "--");
      report_failure(UsageError(
          unknown.empty() ? error.what() : fmt::format("unknown command or option '{}'", unknown.front())));
      log_line(lacks_command() ? app_.help() : "Run with --help to see the options.");
      return kUsageStatus;
    }
    if (piped_ && train_command_->parsed()) return run_piped_train(train_);
    if (piped_ && app_.got_subcommand("chat")) return run_piped_chat(generation_, parse_generate);
    return action_();
  }

 private:
  static GenerateOptions parse_generate(const std::vector<std::string>& flags) {
    std::vector<std::string> argv{"temper", "generate", "MODEL", "--prompt="};
    argv.insert(argv.end(), flags.begin(), flags.end());
    CommandLine line;
    try {
      line.app_.parse(arguments_of(argv));
    } catch (const CLI::ParseError& error) {
      throw UsageError(error.what());
    }
    return line.generation_;
  }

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

  CLI::App app_{"Fine-tunes and runs language and image models on Apple, AMD and NVIDIA GPUs, and on CPUs.",
                "temper"};
  CLI::App* train_command_ = nullptr;
  std::function<int()> action_;
  bool piped_ = false;
  bool json_ = false;
  bool json_before_ = false;  // the command
  BenchOptions bench_;
  TrainOptions train_;
  GenerateOptions generation_;
  ImageOptions image_;
  ExportOptions export_;
  ServeOptions serve_;
  DataOptions data_;
  DeviceOptions device_;
  std::string model_;
};

}  // namespace

int run_command_line(int argc, char** argv) {
  fill_closed_streams();
  std::signal(SIGINT, [](int) { _exit(kInterruptedStatus); });
  std::signal(SIGXFSZ, SIG_IGN);  // a file beyond `ulimit -f` is then a write error like a full disk
  // Before the parse, which may be what fails.
  char** const options_end = std::find(argv, argv + argc, std::string_view("--"));
  if (std::find(argv, options_end, std::string_view("--json")) != options_end) report_failure_as_json();
  try {
    return CommandLine().run(argc, argv);
  } catch (const std::exception& exception) {
    return report_failure(as_error(exception));
  }
}

}  // namespace temper
