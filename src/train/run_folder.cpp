#include "train/run_folder.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "models/json_fields.h"
#include "plan/plan.h"

namespace temper {
namespace {

namespace fs = std::filesystem;

constexpr const char* kMetricsFile = "metrics.jsonl";
constexpr const char* kRecordFile = "run.json";

}  // namespace

TextCodec open_codec(const ModelSource& source) {
  TextCodec codec(source.folder);
  if (!source.adapter) return codec;
  std::optional<std::string> trained_with;
  if (const Path file = *source.adapter / kRecordFile; fs::exists(file)) {
    const Json record = read_json_object(file);
    const JsonFields fields(record, file.string());
    if (fields.count("format_version") > kRunFormatVersion)
      fail("{}: a newer Temper wrote this run", file.string());
    trained_with = fields.text("template", "");
  } else if (const Path own = *source.adapter / "chat_template.jinja"; fs::exists(own)) {
    trained_with = read_file(own, 16 * kMiB);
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
  std::string name = flag;
  if (const Path file = source.adapter.value_or("") / kRecordFile;
      flag.empty() && source.adapter && fs::exists(file)) {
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

RunFolder::RunFolder(Path path, bool overwrite)
    : path_(std::move(path)), metrics_path_(path_ / kMetricsFile) {
  std::error_code ignored;
  Path existing = fs::absolute(path_);
  while (!fs::exists(existing, ignored) && existing.has_relative_path()) existing = existing.parent_path();
  if (!fs::is_directory(existing, ignored))
    fail("{}: cannot be a run folder, since {} is a file", path_.string(), existing.string());
  if (access(existing.c_str(), W_OK | X_OK) != 0)
    fail("{}: cannot write: {}", path_.string(), std::strerror(errno));
  if (!fs::exists(path_, ignored)) return;

  if (fs::exists(path_ / "config.json", ignored))
    fail("{}: this holds a model; choose another output", path_.string());
  // A run that failed leaves only its metrics.
  const bool in_use = std::any_of(fs::directory_iterator(path_), {}, [](const fs::directory_entry& entry) {
    return entry.path().filename() != kMetricsFile;
  });
  if (in_use && !overwrite) {
    fail("{}: the folder is not empty; choose another, or give --overwrite to replace its run",
         path_.string());
  }
  if (in_use && fs::exists(metrics_path_, ignored)) metrics_path_ += ".new";
}

void RunFolder::start() {
  make_folders(path_);
  metrics_.open(metrics_path_);
  if (!metrics_) fail("{}: cannot write: {}", metrics_path_.string(), std::strerror(errno));
}

void RunFolder::add_metrics(const Json& line) {
  metrics_ << to_text(line) << '\n' << std::flush;
  if (!metrics_) fail("{}: cannot write: {}", metrics_path_.string(), std::strerror(errno));
}

void RunFolder::finish(const Adapter& adapter, const Json& record) {
  write_adapter(path_, adapter);
  write_file(path_ / kRecordFile, to_text(record, 2) + "\n");
  fs::rename(metrics_path_, path_ / kMetricsFile);
}

}  // namespace temper
