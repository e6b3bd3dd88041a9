#include <fmt/ranges.h>

#include <algorithm>

#include "base/json.h"
#include "cli/commands.h"
#include "options/option_text.h"

namespace temper::cli {
namespace {

struct NoOptions {
  void declare(OptionTable& /*table*/) {}
};

// An option that several commands declare alike.
struct SharedOption {
  const Option* option;
  std::vector<std::string> commands;
};

int run_options(const NoOptions& /*options*/, bool json) {
  const std::vector<Command> commands = all_commands();
  std::vector<SharedOption> all;
  for (const Command& command : commands) {
    for (const Option& option : command.table) {
      if (option.shown == Shown::kNowhere) continue;
      auto same = std::ranges::find_if(all, [&](const SharedOption& other) {
        return other.option->name == option.name && to_json(*other.option, false) == to_json(option, false);
      });
      if (same == all.end()) same = all.insert(same, {&option});
      same->commands.push_back(command.name);
    }
  }
  Json list = Json::array();
  for (const auto& [option, names] : all) {
    list.push_back(to_json(*option, names.front() == "train"));
    list.back()["commands"] = names;
    const std::string value = placeholder_of(*option);
    if (!json)
      print(fmt::format("{}{}{}  [{}]\n    {}\n", option->flag(), value.empty() ? "" : " ", value,
                        fmt::join(names, ", "), help_of(*option)));
  }
  if (json) print_json({{"options", list}});
  return 0;
}

}  // namespace

Command options_command() {
  return {"options", "List every option, with its default and its commands", run_options};
}

}  // namespace temper::cli
