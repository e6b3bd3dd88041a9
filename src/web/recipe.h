#pragma once

#include <string>
#include <vector>

#include "run/run_record.h"
#include "web/workspace.h"

// What the page asks for, as a command's arguments. A value never becomes a flag, and the command itself
// checks what it says. Whatever is refused is an Error.
namespace temper::web {

using Arguments = std::vector<std::string>;

// A recipe is {"model": ..., "data": ..., "options": {"lr": "1e-3", "rslora": true, "sample-prompt": [...]}},
// where the keys are long flags. `command` is "train", whose output is not given here, or "preview", which
// leaves out the options that it has no use for.
Arguments recipe_arguments(const char* command, const Workspace& workspace, const Json& recipe);
// The options that a recipe may have, as in `temper options --json`, and for each whether a `preview` uses
// it.
Json form_options();

// The recipe of a run from the command line. A chat template that is not the model's
// comes as the text "template".
Json recipe_of_record(const Workspace& workspace, const RunRecord& record);

// For a chat template's text, which is stored in the server's own folder.
std::string template_argument(const Workspace& workspace, const std::string& text);
// The flags that make a run's base write its prompts as the tune does, so that the two can be compared.
Arguments prompt_arguments(const Workspace& workspace, const RunRecord& record);

// RUN/best or RUN/last for those `adapter`s, and RUN for an empty one.
std::string tune_name(const std::string& run, const std::string& adapter);

Json types_by_format();  // the names that an export's "type" may have
// `wanted` is {"format": ..., "type": ..., "adapter": ..., "check": true}, of which only the format must be
// there. The folder is in the run's.
std::string export_folder(const Json& wanted);
Arguments export_arguments(const Workspace& workspace, const std::string& run, const Json& wanted,
                           const std::string& folder);
// An Error unless the rows that a run's export is measured on can be read.
void check_rows_to_measure(const Workspace& workspace, const RunRecord& record);

// The member `key`, which must be a string if it is there and not null.
std::string text_at(const Json& object, const char* key);

}  // namespace temper::web
