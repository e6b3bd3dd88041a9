// Binds the commands' tables to CLI11, which is slow to compile and so appears nowhere else.

#include "cli/command_line.h"

#include <fcntl.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <csignal>
#include <cstdio>

#include "base/error_json.h"
#include "base/interrupt.h"
#include "base/log.h"
#include "base/version.h"
#include "cli/commands.h"
#include "options/option_text.h"

namespace temper {
namespace {

constexpr int kFailureStatus = 1;
constexpr int kUsageStatus = 2;

// CLI11 only finds each option's arguments. The option converts and checks them.
CLI::Option* bind_option(CLI::App& app, Option& option) {
  const std::string names =
      option.letter != 0 ? fmt::format("-{},{}", option.letter, option.flag()) : option.flag();
  const auto set = [&option](const CLI::results_t& arguments) {
    try {
      option.set(arguments);
    } catch (const UsageError& error) {
      throw CLI::ValidationError(option.flag(), error.what());
    }
    return true;
  };
  if (option.field.type == OptionType::kSwitch)  // --flag=false counts as -1
    return app.add_flag_function(
        names, [set](int64_t count) { set({count > 0 ? "true" : "false"}); }, help_of(option));
  CLI::Option* bound = app.add_option(names, set, help_of(option))->type_name(placeholder_of(option));
  return option.field.type == OptionType::kTexts ? bound->take_all() : bound;
}

void bind_options(CLI::App& app, OptionTable& table) {
  for (Option& option : table)
    bind_option(app, option)
        ->required(option.required)
        ->group(option.shown == Shown::kNowhere ? "" : option.heading);
  for (const Option& option : table) {
    for (const std::string& rival : option.excludes)
      app.get_option(option.flag())->excludes(app.get_option(table.at(rival).flag()));
  }
}

// Last first, as CLI11 wants them. It would take the argument after "--name=" as that option's value.
std::vector<std::string> reversed_arguments(const std::vector<std::string>& given) {
  std::vector<std::string> arguments;
  for (auto i = std::ssize(given) - 1; i >= 0; --i) {
    std::string argument = given[i];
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

bool lacks_command(const CLI::App& app) {
  const std::vector<CLI::App*> given = app.get_subcommands();
  return given.empty() ? app.get_require_subcommand_min() > 0 : lacks_command(*given.front());
}

int run_chosen_command(const std::vector<std::string>& arguments) {
  std::vector<cli::Command> commands = cli::all_commands();
  cli::Command* chosen = nullptr;
  bool piped = false, json = false, json_before_command = false;

  CLI::App app("Fine-tunes and runs language and image models on Apple, AMD and NVIDIA GPUs, and on CPUs.",
               "temper");
  app.set_version_flag("--version", fmt::format("temper {}", version()));
  app.require_subcommand(1);
  app.add_flag("--json", json_before_command, "Print the result as JSON");
  app.add_flag("--piped", piped)->group("");
  CLI::App* bench = nullptr;
  for (cli::Command& command : commands) {
    const size_t space = command.name.find(' ');
    if (space != std::string::npos && bench == nullptr)
      bench = app.add_subcommand("bench", "Measure speed and memory")->require_subcommand(1);
    CLI::App* parent = space == std::string::npos ? &app : bench;
    CLI::App* own = parent->add_subcommand(command.name.substr(space + 1), command.help);
    own->add_flag("--json", json, "Print the result as JSON");
    own->callback([&chosen, &command] { chosen = &command; });
    bind_options(*own, command.table);
  }

  try {
    app.parse(reversed_arguments(arguments));
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    std::vector<std::string> unknown = app.remaining(true);
    std::erase(unknown, "--");
    report_failure(UsageError(
        unknown.empty() ? error.what() : fmt::format("unknown command or option '{}'", unknown.front())));
    log_line(lacks_command(app) ? app.help() : "Run with --help to see the options.");
    return kUsageStatus;
  }
  TEMPER_ASSERT(chosen != nullptr);
  return chosen->execute(chosen->table, json || json_before_command, piped);
}

}  // namespace

std::vector<cli::Command> cli::all_commands() {
  return {train_command(),       generate_command(),      chat_command(),   image_command(),
          export_command(),      serve_command(),         eval_command(),   preview_command(),
          tokenize_command(),    devices_command(),       doctor_command(), options_command(),
          bench_train_command(), bench_generate_command()};
}

void parse_arguments(OptionTable& table, const std::vector<std::string>& arguments) {
  CLI::App app;
  bind_options(app, table);
  try {
    app.parse(reversed_arguments(arguments));
  } catch (const CLI::ParseError& error) {
    throw UsageError(error.what());
  }
}

int run_command_line(int argc, char** argv) {
  fill_closed_streams();
  std::signal(SIGINT, [](int) { _exit(kInterruptedStatus); });
  std::signal(SIGXFSZ, SIG_IGN);  // a file beyond `ulimit -f` is then a write error like a full disk
  // Before the parse, which may be what fails.
  char** const options_end = std::find(argv, argv + argc, std::string_view("--"));
  if (std::find(argv, options_end, std::string_view("--json")) != options_end) report_failure_as_json();
  try {
    return run_chosen_command({argv + std::min(argc, 1), argv + argc});
  } catch (const std::exception& exception) {
    return report_failure(as_error(exception));
  }
}

}  // namespace temper
