#pragma once

#include <string>

#include "base/option.h"

// An option as --help, `temper options` and the page show it. Its field must still have its initial value.
namespace temper {

std::string placeholder_of(const Option& option);  // "N" or "a|b"; empty for a switch
std::string help_of(const Option& option);         // with the default
// As docs/commands.md describes it, but for the commands. Only training has records and a form.
Json to_json(const Option& option, bool of_training);

}  // namespace temper
