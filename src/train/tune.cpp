#include "train/tune.h"

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "models/json_fields.h"
#include "plan/plan.h"
#include "text/text_config.h"
#include "train/run_folder.h"

namespace temper {

namespace fs = std::filesystem;

TextCodec open_codec(const ModelSource& source, const TextOptions& given) {
  TextCodec codec(source.folder, given);
  if (!source.adapter) return codec;
  std::optional<std::string> trained_with;
  if (const Path file = *source.adapter / kRunRecordFile; fs::exists(file)) {
    const Json record = read_json_object(file);
    const JsonFields fields(record, file.string());
    if (fields.count("format_version") > kRunFormatVersion)
      fail("{}: a newer Temper wrote this run", file.string());
    trained_with = fields.text("template", "");
  } else {
    try {
      if (const auto own = read_chat_template(*source.adapter)) trained_with = own->text;
    } catch (const Error& error) {
      warn("{}; so the adapter's chat template is not compared with its base's", error.what());
    }
  }
  if (trained_with && trained_with != codec.chat_template_source()) {
    warn("{} was trained with another chat template than the one in {}, which is used",
         source.adapter->string(), source.folder.string());
  }
  return codec;
}

std::optional<DType> resolve_quantization(const std::string& flag, const ModelSource& source,
                                          const Blueprint& model) {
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
      if (name != "none" && name != "nf4" && name != "int8") base->reject("quantize", "none, nf4 or int8");
      if (name != "none")
        inform("The base is quantised to {}, as in training; --quantize none leaves it whole", name);
    }
  }
  if (name == "nf4") return DType::kNF4;
  return name == "int8" ? std::optional(DType::kInt8) : std::nullopt;
}

}  // namespace temper
