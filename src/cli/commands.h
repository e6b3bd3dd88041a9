#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/option.h"

namespace temper {
class Backend;
struct Plan;
}  // namespace temper

// Each command has a file with its options and its printing. docs/commands.md describes them.
namespace temper::cli {

struct Command {
  // `run` returns the exit status. `run_piped` stands in for it under --piped: see report_to_caller().
  template <class Options>
  Command(const char* name, const char* help, int (*run)(const Options&, bool json),
          int (*run_piped)(const Options&) = nullptr)
      : name(name), help(help) {
    const auto options = std::make_shared<Options>();
    options->declare(table);
    execute = [=](OptionTable& parsed, bool json, bool piped) {
      if constexpr (requires { options->complete(parsed); }) {
        parsed.section({""})("json", json, "");  // a job file may give this flag too
        options->complete(parsed);
      }
      parsed.finish();
      return piped && run_piped != nullptr ? run_piped(*options) : run(*options, json);
    };
  }

  std::string name;  // "train", or "bench train"
  std::string help;
  OptionTable table;
  std::function<int(OptionTable& parsed, bool json, bool piped)> execute;
};

Command train_command();
Command generate_command();
Command chat_command();
Command image_command();
Command export_command();
Command serve_command();
Command eval_command();
Command preview_command();
Command tokenize_command();
Command devices_command();
Command doctor_command();
Command options_command();
Command bench_train_command();
Command bench_generate_command();

std::vector<Command> all_commands();  // in the order of --help

// To standard output, at once. A failure to write is an Error.
void print(std::string_view text);
void print_json(const Json& value);
void print_plan(const Plan& plan, const Backend& backend, bool json);  // for --dry-run

// For `temper --piped COMMAND --json`, which only python/temper runs. It is internal: the two ship together.
//
// Prints {"report": value} and waits for a line: "go", which gives true, or any other to stop the work. The
// end of the input also stops it, so a run whose caller has died is saved.
bool report_to_caller(const Json& value);

}  // namespace temper::cli
