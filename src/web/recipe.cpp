#include "web/recipe.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "base/digest.h"
#include "base/error.h"
#include "base/json.h"
#include "base/quote.h"
#include "jobs/train/run_folder.h"
#include "jobs/train/train_data.h"
#include "quant/type_choices.h"

namespace temper::web {
namespace {

constexpr size_t kMaxValueBytes = 65536;
constexpr size_t kMaxListItems = 32;

enum class Takes { kValue, kNothing, kValues, kFile, kRowsOrFraction, kAdapter };

struct Flag {
  Takes takes = Takes::kValue;
  bool in_preview = false;
};

// No other can be given, so none that names a file goes unchecked.
const std::map<std::string, Flag> kFlags{{"max-length", {Takes::kValue, true}},
                                         {"columns", {Takes::kValue, true}},
                                         {"text-rows", {Takes::kValue, true}},
                                         {"skip-bad-rows", {Takes::kNothing, true}},
                                         {"encoding", {Takes::kValue, true}},
                                         {"system", {Takes::kValue, true}},
                                         {"no-system", {Takes::kNothing, true}},
                                         {"thinking", {Takes::kValue, true}},
                                         {"chat-template", {Takes::kFile, true}},
                                         {"special-tokens", {Takes::kValue, true}},
                                         {"resolution", {Takes::kValue, true}},
                                         {"trigger", {Takes::kValue, true}},
                                         {"default-caption", {Takes::kValue, true}},
                                         {"caption-column", {Takes::kValue, true}},
                                         {"no-folder-names", {Takes::kNothing, true}},
                                         {"flip-x", {Takes::kNothing, true}},
                                         {"valid", {Takes::kRowsOrFraction}},
                                         {"adapter", {Takes::kAdapter}},
                                         {"sample-prompt", {Takes::kValues}},
                                         {"no-shuffle", {Takes::kNothing}},
                                         {"rslora", {Takes::kNothing}},
                                         {"train-embeddings", {Takes::kNothing}},
                                         {"allow-untrained-tokens", {Takes::kNothing}},
                                         {"allow-cut-rows", {Takes::kNothing}},
                                         {"steps", {}},
                                         {"epochs", {}},
                                         {"batch-size", {}},
                                         {"eval-every", {}},
                                         {"save-every", {}},
                                         {"seed", {}},
                                         {"rank", {}},
                                         {"alpha", {}},
                                         {"dropout", {}},
                                         {"target-modules", {}},
                                         {"lr", {}},
                                         {"warmup", {}},
                                         {"schedule", {}},
                                         {"weight-decay", {}},
                                         {"max-grad-norm", {}},
                                         {"optimizer", {}},
                                         {"quantize", {}},
                                         {"memory-limit", {}},
                                         {"sample-every", {}},
                                         {"sample-size", {}},
                                         {"sample-steps", {}}};

std::string value_text(const std::string& key, const Json& value) {
  if (!value.is_string() && !value.is_number()) fail("{}: wanted a string or a number", key);
  std::string text = value.is_string() ? value.get<std::string>() : to_text(value);
  if (text.empty() || text.size() > kMaxValueBytes || text.find('\0') != std::string::npos)
    fail("{}: wanted text of 1 to {} bytes, with no NUL", key, kMaxValueBytes);
  return text;
}

void add_flag(const Workspace& workspace, const std::string& key, Takes takes, const Json& value,
              Arguments& arguments) {
  if (takes == Takes::kNothing) {
    if (!value.is_boolean()) fail("{}: wanted true or false", key);
    if (value.get<bool>()) arguments.push_back("--" + key);
    return;
  }
  if (takes == Takes::kValues) {
    if (!value.is_array() || value.size() > kMaxListItems)
      fail("{}: wanted a list of up to {}", key, kMaxListItems);
    for (const Json& item : value) add_flag(workspace, key, Takes::kValue, item, arguments);
    return;
  }
  std::string text = value_text(key, value);
  if (takes == Takes::kFile || (takes == Takes::kRowsOrFraction && !as_number(text))) {
    text = workspace.input(text);
  } else if (takes == Takes::kAdapter) {
    text = workspace.adapter(text);
  }
  arguments.push_back(fmt::format("--{}={}", key, text));
}

Arguments arguments_of(const char* command, const Workspace& workspace, const Json& recipe) {
  Arguments arguments{command, naming("model", [&] { return workspace.model(text_at(recipe, "model")); }),
                      naming("data", [&] { return workspace.input(text_at(recipe, "data")); })};
  const Json options = recipe.value("options", Json::object());
  if (!options.is_object()) fail("options: wanted an object");
  for (const auto& [key, value] : options.items()) {
    const auto flag = kFlags.find(key);
    if (flag == kFlags.end()) fail("the page has no option {}", quote(key));
    if (arguments[0] == "train" || flag->second.in_preview)
      add_flag(workspace, key, flag->second.takes, value, arguments);
  }
  return arguments;
}

std::string recorded_name(const Workspace& workspace, const std::string& path) {
  const std::optional<std::string> name = Path(path).is_absolute() ? workspace.name_of(path) : path;
  if (!name) fail("{} is outside the workspace", path);
  return *name;
}

Json member(const Json& object, const char* key) {
  return object.is_object() ? object.value(key, Json()) : Json();
}

std::string own_template(const Json& record) {
  return member(record, "own_template") == true ? text_at(record, "template") : "";
}

// As --thinking takes it, or empty.
std::string thinking_of(const Json& record) {
  const Json thinking = member(record, "thinking");
  return !thinking.is_boolean() ? "" : thinking.get<bool>() ? "on" : "off";
}

}  // namespace

std::string text_at(const Json& object, const char* key) {
  if (!object.is_object()) fail("wanted an object with \"{}\"", key);
  const auto value = object.find(key);
  if (value == object.end() || value->is_null()) return "";
  if (!value->is_string()) fail("{}: wanted a string", key);
  return value->get<std::string>();
}

Arguments preview_arguments(const Workspace& workspace, const Json& recipe) {
  return arguments_of("preview", workspace, recipe);
}

std::vector<std::string> preview_options() {
  std::vector<std::string> keys;
  for (const auto& [key, flag] : kFlags) {
    if (flag.in_preview) keys.push_back(key);
  }
  return keys;
}

Arguments train_arguments(const Workspace& workspace, const Json& recipe) {
  return arguments_of("train", workspace, recipe);
}

Json recipe_of_record(const Workspace& workspace, const Json& record) {
  if (!record.contains("options")) fail("it has no record of its options");
  if (text_at(record, "kind") == "image") fail("its record does not hold its resolutions and prompts");
  const Json stored = member(record, "options"), base = member(record, "base"), data = member(record, "data");
  const Json text = {{"system", member(record, "given_system")},
                     {"special_tokens", member(record, "special_tokens")}};
  Json options = Json::object();
  for (const Json* part : {&stored, &base, &data, &text}) {
    if (!part->is_object()) fail("its record is damaged");
    for (const auto& [key, value] : part->items()) {
      std::string flag = key;
      std::replace(flag.begin(), flag.end(), '_', '-');
      if (!kFlags.contains(flag)) continue;
      Arguments items;
      for (const Json& item : value.is_array() ? value : Json::array())
        items.push_back(value_text(flag, item));
      const Json given = value.is_array() ? Json(fmt::to_string(fmt::join(items, ","))) : value;
      if (given.is_string() ? !given.get<std::string>().empty() : !given.is_null()) options[flag] = given;
    }
  }
  options["no-shuffle"] = member(stored, "shuffle") == false;
  if (const Json piece = member(data, "piece_length");
      !piece.is_null() && piece != member(stored, "max_length"))
    options.erase("max-length");     // it was not given, and would lengthen the pieces of plain text
  options["allow-cut-rows"] = true;  // it has begun with these rows
  if (record.contains("system") && record.at("system").is_null()) options["no-system"] = true;
  if (const std::string thinking = thinking_of(record); !thinking.empty()) options["thinking"] = thinking;
  if (member(data, "rows_held_out") == 0) options.erase("eval-every");
  if (const std::string file = text_at(data, "valid_file"); !file.empty())
    options["valid"] = recorded_name(workspace, file);
  if (const std::string start = text_at(stored, "adapter"); !start.empty())
    options["adapter"] = recorded_name(workspace, start);

  std::string model = text_at(base, "model");
  if (Path(model).is_absolute()) model = workspace.name_of(model).value_or(model);
  if (const std::string revision = text_at(base, "revision"); !revision.empty()) model += "@" + revision;
  return {{"model", model},
          {"data", recorded_name(workspace, text_at(data, "file"))},
          {"options", options},
          {"template", own_template(record)}};
}

std::string template_argument(const Workspace& workspace, const std::string& text) {
  const Path file = workspace.state_file(digest(text) + ".jinja");
  make_folders(file.parent_path());
  write_file(file, text);
  return "--chat-template=" + file.string();
}

Arguments prompt_arguments(const Workspace& workspace, const Json& record) {
  Arguments arguments;
  if (const std::string thinking = thinking_of(record); !thinking.empty())
    arguments.push_back("--thinking=" + thinking);
  if (const std::string text = own_template(record); !text.empty())
    arguments.push_back(template_argument(workspace, text));
  return arguments;
}

std::string tune_name(const std::string& run, const std::string& adapter) {
  if (adapter.empty()) return run;
  if (adapter != "best" && adapter != "last") fail("adapter: wanted best or last, got {}", quote(adapter));
  return run + "/" + adapter;
}

std::string export_folder(const Json& wanted) {
  const std::string format = text_at(wanted, "format");
  if (format != "merged" && format != "gguf" && format != "gguf-lora")
    fail("format: wanted merged, gguf or gguf-lora, got {}", quote(format));
  std::string name = format;
  if (const std::string type = text_at(wanted, "type"); !type.empty())
    name += fmt::format("-{}", export_type(format, type).name);
  name = tune_name(name, text_at(wanted, "adapter"));
  std::replace(name.begin(), name.end(), '/', '-');
  return "exports/" + name;
}

void check_rows_to_measure(const Workspace& workspace, const Json& record) {
  const Json data = member(record, "data");
  const std::string separate = text_at(data, "valid_file"),
                    valid = text_at(member(record, "options"), "valid");
  if (separate.empty() || !holds_out_enough(record))
    workspace.input(recorded_name(workspace, text_at(data, "file")));
  if (!separate.empty()) workspace.input(recorded_name(workspace, separate));
  if (separate.empty() && !valid.empty() && !as_number(valid))
    workspace.input(recorded_name(workspace, valid));
}

Arguments export_arguments(const Workspace& workspace, const std::string& run, const Json& wanted,
                           const std::string& folder) {
  const std::string format = text_at(wanted, "format");
  const std::string model = workspace.model(tune_name(run, text_at(wanted, "adapter")));
  const Path output = "." / workspace.path_of(run + "/" + folder).lexically_relative(workspace.root()) /
                      (format == "merged" ? "" : Path(run).filename().string() + ".gguf");
  Arguments arguments{"export", model, "--format=" + format, "--output=" + output.string(), "--overwrite"};
  if (const std::string type = text_at(wanted, "type"); !type.empty()) arguments.push_back("--type=" + type);
  if (member(wanted, "check") == true) {
    naming("the export cannot be measured", [&] {
      check_rows_to_measure(workspace, read_json_object(workspace.path_of(run) / kRunRecordFile));
    });
  } else {
    arguments.emplace_back("--no-check");
  }
  return arguments;
}

}  // namespace temper::web
