#include "jobs/tune.h"

#include "base/error.h"
#include "base/json.h"
#include "base/json_fields.h"
#include "base/log.h"
#include "base/quote.h"
#include "plan/plan.h"
#include "quant/type_choices.h"
#include "text/files/text_config.h"

namespace temper {

namespace {

namespace fs = std::filesystem;

// Most programs know only a system message, and a template may write a developer's otherwise.
constexpr const char* kSystemAsDeveloper =
    "{%- if messages[0]['role'] == 'system' %}\n"
    "{%- set messages = [{'role': 'developer', 'content': messages[0]['content']}] + messages[1:] %}\n"
    "{%- endif %}\n";

}  // namespace

void take_recorded_text(const Json& record, const std::string& source, TextOptions& options) {
  const JsonFields fields(record, source);
  if (!options.system && options.inherit_system && fields.find("system") != nullptr)
    options.system = fields.text("system");
  if (!options.thinking && fields.find("thinking") != nullptr)
    options.thinking = fields.flag("thinking", false);
  if (const Json* tokens = fields.find("special_tokens");
      tokens != nullptr && options.special_tokens.empty()) {
    for (const Json& token : *tokens) {
      if (!token.is_string()) fields.reject("special_tokens", "a list of strings");
      options.special_tokens.insert(token.get<std::string>());
    }
  }
  if (!options.chat_template && fields.flag("own_template", false))
    options.chat_template = {fields.text("template"), source + " (template)"};
}

bool has_own_tokenizer(const TextCodec& codec) {
  return codec.config().tokenizer_source == codec.options().adapter;
}

Json text_record(const TextCodec& codec, const Dataset& rows) {
  const TextOptions& options = codec.options();
  const bool shares = rows.shared_system && options.inherit_system;
  return {{"template", codec.has_chat_template() ? Json(codec.chat_template_source()) : Json()},
          {"own_template", options.chat_template && codec.has_chat_template()},
          {"own_tokenizer", has_own_tokenizer(codec)},
          {"system", or_null(shares ? rows.shared_system : options.system)},
          {"system_role", shares && rows.system_is_developers ? "developer" : "system"},
          {"given_system", or_null(options.system)},
          {"thinking", or_null(options.thinking)},
          {"special_tokens", options.special_tokens},
          {"spelled_tools", codec.has_spelled_tools()}};
}

TextCodec open_codec(const ModelSource& source, const TextOptions& given) {
  if (!source.adapter) return TextCodec(source.folder, given);
  TextOptions options = given;
  options.adapter = *source.adapter;
  const Json record = read_run_record(*source.adapter);
  if (record.is_null()) return TextCodec(source.folder, options);

  const std::string file = (*source.adapter / kRunRecordFile).string();
  if (record.value("own_tokenizer", Json()) == true) options.adapter /= kRunTokenizerFolder;
  take_recorded_text(record, file, options);
  if (options.system && !given.system)
    inform("Chats without a system message get the run's: {}", quote(*options.system));
  TextCodec codec(source.folder, options);
  const std::string trained_with = JsonFields(record, file).text("template", "");
  if (given.inherit_system && !given.chat_template && !codec.config().tool_template &&
      record.value("system_role", Json()) == "developer") {
    options.chat_template = {kSystemAsDeveloper + trained_with, file + " (template)"};
    return TextCodec(source.folder, options);
  }
  if (options.chat_template || !record.contains("template") || trained_with == codec.chat_template_source())
    return codec;
  inform("{} is used with the chat template of its training, which {} does not have",
         source.adapter->string(), source.name);
  options.chat_template = {trained_with, file + " (template)"};
  return TextCodec(source.folder, options);
}

std::optional<DType> resolve_quantization(const std::string& flag, const ModelSource& source,
                                          const ModelSpec& model) {
  if (const auto stored = stored_quantization(model)) {
    inform("The weights are stored as {}, and are used as they are{}", quantization_name(stored),
           flag.empty() || flag == quantization_name(stored)
               ? ""
               : fmt::format(" in spite of --quantize {}", flag));
    return std::nullopt;
  }
  return quantization_of(flag, source.adapter);
}

std::optional<DType> quantization_of(const std::string& flag, const std::optional<Path>& run) {
  std::string name = flag;
  if (const Path file = run.value_or("") / kRunRecordFile; flag.empty() && run && fs::exists(file)) {
    const Json record = read_json_object(file);
    if (const auto base = JsonFields(record, file.string()).object("base")) {
      name = base->text("quantize", "none");
      if (name != "none" && !quantize_choice(name)) base->reject("quantize", either(quantize_names()));
      if (name != "none")
        inform("The base is quantised to {}, as in training; --quantize none leaves it whole", name);
    }
  }
  return quantize_choice(name);
}

}  // namespace temper
