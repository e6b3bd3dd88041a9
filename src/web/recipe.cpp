#include "web/recipe.h"

#include <algorithm>

#include "base/digest.h"
#include "base/error.h"
#include "base/json.h"
#include "base/json_fields.h"
#include "base/quote.h"
#include "options/option_text.h"
#include "options/recorded_options.h"
#include "options/train_options.h"
#include "quant/type_choices.h"
#include "run/run_files.h"
#include "text/chat/thinking.h"

namespace temper::web {
namespace {

constexpr size_t kMaxValueBytes = 65536;
constexpr size_t kMaxListItems = 32;

bool is_for_preview(const std::string& name) {
  static PreviewOptions options;
  static const OptionTable table(options);
  return table.find(name) != nullptr;
}

std::string checked_path(const Workspace& workspace, PathRole role, const std::string& text) {
  if (role == PathRole::kNone || (role == PathRole::kPathOrNumber && as_number(text))) return text;
  if (role == PathRole::kPathOrId && !fs::exists(workspace.path_of(text))) return text;
  return workspace.adapter(text);
}

std::string flag_with(const Workspace& workspace, const Option& option, const Json& value) {
  if (!value.is_string() && !value.is_number()) fail("{}: wanted a string or a number", option.name);
  const std::string text = value.is_string() ? value.get<std::string>() : to_text(value);
  if ((text.empty() && !option.may_be_empty) || text.size() > kMaxValueBytes ||
      text.find('\0') != std::string::npos)
    fail("{}: wanted text of 1 to {} bytes, with no NUL", option.name, kMaxValueBytes);
  return option.flag() + "=" + checked_path(workspace, option.path, text);
}

void add_flag(const Workspace& workspace, const Option& option, const Json& value, Arguments& arguments) {
  if (option.field.type == OptionType::kSwitch) {
    if (!value.is_boolean()) fail("{}: wanted true or false", option.name);
    if (value.get<bool>()) arguments.push_back(option.flag());
  } else if (option.field.type == OptionType::kTexts) {
    if (!value.is_array() || value.size() > kMaxListItems)
      fail("{}: wanted a list of up to {}", option.name, kMaxListItems);
    for (const Json& item : value) arguments.push_back(flag_with(workspace, option, item));
  } else {
    arguments.push_back(flag_with(workspace, option, value));
  }
}

std::string recorded_name(const Workspace& workspace, const std::string& path) {
  const std::optional<std::string> name = Path(path).is_absolute() ? workspace.name_of(path) : path;
  if (!name) fail("{} is outside the workspace", path);
  return *name;
}

std::string own_template(const RunRecord& record) {
  return record.text.own_template ? record.text.chat_template.value_or("") : "";
}

// The options that give that run again, but for its template.
TrainOptions options_to_resume(const RunRecord& record) {
  if (!record.exists()) fail("it has no record of its options");
  if (record.base.model.empty() || record.data.file.empty()) fail("its record is damaged");
  if (record.kind == ModelKind::kImage && record.find(*train_option_defaults().find("resolution")) == nullptr)
    fail("its record does not hold its resolutions and prompts");
  TrainOptions options = options_of_run(record);
  options.text.chat_template.reset();
  options.allow_cut_rows = record.kind == ModelKind::kText;  // the run has begun with these rows
  // If the two differ, --max-length was not given, and would lengthen the pieces of plain text.
  if (options.piece_length && options.piece_length != options.max_length) options.max_length.reset();
  if (record.data.rows_held_out == 0) options.eval_every.reset();
  return options;
}

}  // namespace

std::string text_at(const Json& object, const char* key) { return JsonFields(object, "").text(key, ""); }

Arguments recipe_arguments(const char* command, const Workspace& workspace, const Json& recipe) {
  Arguments arguments{command, naming("model", [&] { return workspace.model(text_at(recipe, "model")); }),
                      naming("data", [&] { return workspace.input(text_at(recipe, "data")); })};
  const Json options = recipe.value("options", Json::object());
  if (!options.is_object()) fail("options: wanted an object");
  for (const auto& [key, value] : options.items()) {
    const Option* option = train_option_defaults().find(key);
    if (option == nullptr || !option->is_on_page()) fail("the page has no option {}", quote(key));
    if (arguments[0] == "train" || is_for_preview(key)) add_flag(workspace, *option, value, arguments);
  }
  return arguments;
}

Json form_options() {
  Json options = Json::array();
  for (const Option& option : train_option_defaults()) {
    if (!option.is_on_page()) continue;
    options.push_back(to_json(option, true));
    options.back()["preview"] = is_for_preview(option.name);
  }
  return options;
}

Json recipe_of_record(const Workspace& workspace, const RunRecord& record) {
  TrainOptions recorded = options_to_resume(record);
  Json options = Json::object();
  for (const Option& option : OptionTable(recorded)) {
    const Json value = option.field.get();
    if (!option.is_on_page() || value == train_option_defaults().find(option.name)->field.get()) continue;
    const Arguments texts = option.arguments_for(value);
    options[option.name] = option.field.type == OptionType::kSwitch  ? Json(true)
                           : option.field.type == OptionType::kTexts ? Json(texts)
                           : option.path == PathRole::kNone          ? Json(texts.front())
                                                            : Json(recorded_name(workspace, texts.front()));
  }
  std::string model = record.base.model;
  if (Path(model).is_absolute()) model = workspace.name_of(model).value_or(model);
  if (!record.base.revision.empty()) model += "@" + record.base.revision;
  return {{"model", model},
          {"data", recorded_name(workspace, record.data.file)},
          {"options", options},
          {"template", own_template(record)}};
}

std::string template_argument(const Workspace& workspace, const std::string& text) {
  const Path file = workspace.state_file(digest(text) + ".jinja");
  make_folders(file.parent_path());
  write_file(file, text);
  return "--chat-template=" + file.string();
}

Arguments prompt_arguments(const Workspace& workspace, const RunRecord& record) {
  Arguments arguments;
  if (const std::optional<bool> thinking =
          record.text.thinking ? record.text.thinking : record.text.rows_think;
      thinking && ThinkingSwitch(record.text.chat_template.value_or("")).exists())
    arguments.emplace_back(*thinking ? "--thinking=on" : "--thinking=off");
  if (!record.text.kwargs.empty()) arguments.push_back("--chat-template-kwargs=" + record.text.kwargs);
  if (const std::string text = own_template(record); !text.empty())
    arguments.push_back(template_argument(workspace, text));
  return arguments;
}

std::string tune_name(const std::string& run, const std::string& adapter) {
  if (adapter.empty()) return run;
  if (adapter != "best" && adapter != "last") fail("adapter: wanted best or last, got {}", quote(adapter));
  return run + "/" + adapter;
}

Json types_by_format() {
  Json types;
  for (const std::string& format : export_format_names()) {
    for (const ExportType& type : export_types(format)) types[format].push_back(type.name);
  }
  return types;
}

std::string export_folder(const Json& wanted) {
  const std::string format = text_at(wanted, "format");
  if (!types_by_format().contains(format))
    fail("format: wanted {}, got {}", either(export_format_names()), quote(format));
  std::string name = format;
  if (const std::string type = text_at(wanted, "type"); !type.empty())
    name += fmt::format("-{}", export_type(format, type).name);
  name = tune_name(name, text_at(wanted, "adapter"));
  std::replace(name.begin(), name.end(), '/', '-');
  return "exports/" + name;
}

void check_rows_to_measure(const Workspace& workspace, const RunRecord& record) {
  const std::string &separate = record.data.valid_file, &valid = record.options.valid;
  if (separate.empty() || !record.holds_out_enough())
    workspace.input(recorded_name(workspace, record.data.file));
  if (!separate.empty()) workspace.input(recorded_name(workspace, separate));
  if (separate.empty() && !valid.empty() && !as_number(valid))
    workspace.input(recorded_name(workspace, valid));
}

Arguments export_arguments(const Workspace& workspace, const std::string& run, const Json& wanted,
                           const std::string& folder) {
  const std::string format = text_at(wanted, "format");
  const std::string model = workspace.model(tune_name(run, text_at(wanted, "adapter")));
  const Path output = "." / workspace.path_of(run + "/" + folder).lexically_relative(workspace.root()) /
                      (export_format(format).is_folder ? "" : Path(run).filename().string() + ".gguf");
  Arguments arguments{"export", model, "--format=" + format, "--output=" + output.string(), "--overwrite"};
  if (const std::string type = text_at(wanted, "type"); !type.empty()) arguments.push_back("--type=" + type);
  if (wanted.value("check", Json()) == true) {
    naming("the export cannot be measured", [&] {
      check_rows_to_measure(
          workspace, {read_json_object(workspace.path_of(run) / kRunRecordFile), workspace.path_of(run)});
    });
  } else {
    arguments.emplace_back("--no-check");
  }
  return arguments;
}

}  // namespace temper::web
