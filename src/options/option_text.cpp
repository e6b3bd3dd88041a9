#include "options/option_text.h"

#include <fmt/ranges.h>

#include <map>

#include "base/json.h"

namespace temper {

NLOHMANN_JSON_SERIALIZE_ENUM(PathRole, {{PathRole::kNone, nullptr},
                                        {PathRole::kPath, "path"},
                                        {PathRole::kPathOrId, "path_or_id"},
                                        {PathRole::kPathOrNumber, "path_or_number"}})
NLOHMANN_JSON_SERIALIZE_ENUM(Recorded, {{Recorded::kNo, nullptr},
                                        {Recorded::kNoted, "noted"},
                                        {Recorded::kCompared, "compared"},
                                        {Recorded::kInherited, "inherited"}})

namespace {

struct TypeWords {
  const char *name, *placeholder;
  bool has_range = false;
};

const std::map<OptionType, TypeWords> kTypeWords{{OptionType::kSwitch, {"switch", ""}},
                                                 {OptionType::kInteger, {"integer", "N", true}},
                                                 {OptionType::kNumber, {"number", "X", true}},
                                                 {OptionType::kText, {"text", "TEXT"}},
                                                 {OptionType::kTexts, {"texts", "TEXT"}},
                                                 {OptionType::kNames, {"names", "NAME,..."}},
                                                 {OptionType::kIntegers, {"integers", "N,...", true}},
                                                 {OptionType::kMapping, {"mapping", "KEY=VALUE,..."}},
                                                 {OptionType::kSize, {"size", "WxH", true}},
                                                 {OptionType::kBytes, {"bytes", "SIZE"}}};

// Null where code works the default out.
Json default_value(const Option& option, ModelKind kind) {
  if (const std::string& value = option.declared_default(kind); !value.empty()) return option.parse({value});
  if (option.field.type == OptionType::kSwitch) return false;
  return option.usual.empty() && option.has_value() ? option.field.get() : Json();
}

std::string default_text(const Option& option, ModelKind kind) {
  if (!option.declared_default(kind).empty()) return option.declared_default(kind);
  if (option.field.type == OptionType::kSwitch) return "";
  return !option.usual.empty() || !option.has_value() ? option.usual
                                                      : option.arguments_for(option.field.get())[0];
}

std::string default_text(const Option& option) {
  const std::string text = default_text(option, ModelKind::kText),
                    image = default_text(option, ModelKind::kImage);
  return text == image   ? text
         : image.empty() ? text + " for text"
                         : fmt::format("{}; for images, {}", text, image);
}

}  // namespace

std::string placeholder_of(const Option& option) {
  if (!option.placeholder.empty() || option.positional) return option.placeholder;
  return option.choices.empty() ? kTypeWords.at(option.field.type).placeholder
                                : fmt::to_string(fmt::join(option.choices, "|"));
}

std::string help_of(const Option& option) {
  const std::string usual = default_text(option);
  return option.help + (option.field.type == OptionType::kTexts ? "; may be given several times" : "") +
         (usual.empty() ? "" : " (default: " + usual + ")");
}

Json to_json(const Option& option, bool of_training) {
  const TypeWords& type = kTypeWords.at(option.field.type);
  Json json = {{"name", option.name},
               {"flag", option.flag()},
               {"letter", option.letter != 0 ? Json(std::string(1, option.letter)) : Json()},
               {"type", type.name},
               {"placeholder", placeholder_of(option)},
               {"heading", option.heading},
               {"help", option.help},
               {"default", default_value(option, option.only_for.value_or(ModelKind::kText))},
               {"default_text", default_text(option)},
               {"kinds", Json::object()},
               {"range", type.has_range ? Json(option.range) : Json()},
               {"choices", option.choices},
               {"path", option.path},
               {"positional", option.positional},
               {"negation", option.field.is_negation},
               {"environment", option.variable.empty() ? Json() : Json(option.variable)},
               {"excludes", option.excludes},
               {"aliases", option.aliases}};
  for (const ModelKind kind : {ModelKind::kText, ModelKind::kImage}) {
    if (option.applies_to(kind))
      json["kinds"][name_of(kind)] = {{"default", default_value(option, kind)},
                                      {"default_text", default_text(option, kind)}};
  }
  if (!of_training) return json;
  json["recorded"] = option.recorded.value();
  json["key"] = option.recorded == Recorded::kNo ? Json() : Json(option.key);
  json["page"] =
      option.is_on_page() ? Json{{"label", option.label}, {"first", option.shown == Shown::kFirst}} : Json();
  return json;
}

}  // namespace temper
