#include "export/export_job.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/json.h"
#include "base/log.h"
#include "export/destination.h"
#include "export/export_types.h"
#include "export/gguf_adapter.h"
#include "export/gguf_export.h"
#include "export/held_out.h"
#include "export/model_folder.h"
#include "export/modelfile.h"
#include "export/staging.h"
#include "models/gguf_limits.h"
#include "train/loss.h"
#include "train/resuming.h"
#include "train/train_data.h"
#include "train/tune.h"

namespace temper {
namespace {

namespace fs = std::filesystem;

// Differences below this many nats are rounding.
constexpr double kLossNoise = 0.002;
constexpr double kLeastGainKept = 0.75;
constexpr double kMostLossGrowth = 1.1;

struct ExportInterrupted : std::exception {};

void stop_if_interrupted() {
  if (interrupted()) throw ExportInterrupted();
}

Path record_file_of(const ModelSource& source) { return source.adapter.value_or("") / "run.json"; }

// Null unless the adapter is a run's.
Json record_of(const ModelSource& source) {
  if (!source.adapter || !fs::exists(record_file_of(source))) return {};
  Json record = read_json_object(record_file_of(source));
  // A template that writes the date must write that of the training, unless the user has set another.
  if (record.contains("template_time"))
    setenv("SOURCE_DATE_EPOCH", to_text(record.at("template_time")).c_str(), 0);
  return record;
}

class Export {
 public:
  explicit Export(const ExportOptions& options)
      : options_(options),
        type_(export_type(options.format, options.type)),
        result_{.type = std::string(type_.name)},
        destination_(options.output, options.format == "merged", options.overwrite),
        source_(find_model(options.model, options.adapter, ModelFiles::kAll)),
        record_(record_of(source_)),
        codec_(open_codec(source_, options.text)),
        config_(source_.config()) {
    destination_.refuse_to_replace(source_.folder);
  }

  ExportResult run() {
    Blueprint model = open_blueprint(source_, config_);
    quantize_ = resolve_quantization(options_.quantize, source_, model);
    result_.base_type = quantization_name(quantize_ ? quantize_ : stored_quantization(model));
    if (options_.format == "gguf-lora") {
      prepare_adapter(model);
    } else {
      prepare_merge(std::move(model));
    }
    find_rows();

    const InterruptWatch watch;
    const Staging staging(destination_.folder());
    if (!rows_.empty()) measure_before();
    write(staging.folder());
    if (options_.check) reload(staging.folder());
    stop_if_interrupted();
    for (const std::string& name : names_in(staging.folder())) {
      result_.files.push_back(destination_.folder() / name);
      if (fs::is_regular_file(staging.folder() / name))
        result_.bytes += static_cast<int64_t>(fs::file_size(staging.folder() / name));
    }
    staging.commit(destination_.entries_to_replace(), destination_.main_entry());
    return result_;
  }

 private:
  void check_fits_gguf(const DecoderConfig& config) const {
    if (const std::string obstacle = gguf_obstacle(config); !obstacle.empty())
      fail("{}: {}; use --format merged", options_.model, obstacle);
    for (const std::string& caveat : gguf_caveats(config)) warn("{}", caveat);
  }

  void prepare_adapter(const Blueprint& model) {
    if (!model.adapter) fail("{} has no adapter: give a run folder, or --adapter", options_.model);
    if (!model.adapter->whole_modules.empty()) {
      fail("{}: the adapter replaces {}, which a GGUF adapter cannot do; use --format gguf",
           source_.adapter->string(), fmt::join(model.adapter->whole_modules, " and "));
    }
    check_fits_gguf(model.config);
    result_.adapted_tensors = std::ssize(lora_pairs(*model.adapter, config_));
    adapter_ = model.adapter;
  }

  void prepare_merge(Blueprint model) {
    auto noting = std::make_unique<FingerprintedWeights>(std::move(model.weights));
    noted_ = noting.get();
    model.weights = std::move(noting);
    merged_.emplace(std::move(model), quantize_, options_.device.threads);
    result_.adapted_tensors = merged_->adapted_tensors();
    if (options_.format == "gguf") {
      check_fits_gguf(merged_->config());
      metadata_ = naming(source_.name, [&] {
        return gguf_metadata(Path(options_.output).stem().string(), merged_->config(), codec_, type_);
      });
    }
    const std::string base =
        result_.base_type == "none"
            ? fmt::format("the weights of {} as they are stored", source_.name)
            : fmt::format("the decoded {} weights of {}", result_.base_type, source_.name);
    if (source_.adapter) {
      inform("Merging {} tensors of the adapter into {}", result_.adapted_tensors, base);
    } else {
      inform("There is no adapter: converting {}", base);
    }
    if (config_.multimodal) inform("Only the language model is exported, so the export takes no images");
    if (config_.tied_embeddings && !merged_->config().tied_embeddings)
      inform("The head and the embeddings differ, so the export unties them");
  }

  void find_rows() {
    if (!options_.check) return;
    if (!options_.valid.empty()) {
      rows_ = load_dataset(options_.valid, codec_,
                           dataset_options(options_.max_length, config_.context, options_.read, true))
                  .examples;
      return;
    }
    try {
      if (record_.is_null())
        fail("{} is not a run with held-out rows", source_.adapter.value_or(options_.model).string());
      rows_ = rows_to_check(record_, record_file_of(source_), codec_).examples;
    } catch (const Error& error) {
      warn("the export's loss is not measured ({}): give some rows with --valid FILE", error.what());
    }
  }

  // Only one model is loaded at a time.
  Loss loss_of(const char* what, const Blueprint& model, std::optional<DType> quantize) const {
    inform("Measuring {}", what);
    PlanOptions plan = options_.plan;
    plan.quantize = quantize;
    try {
      const Loss loss = evaluate(*open_device(options_.device), model, rows_of(rows_), plan);
      stop_if_interrupted();
      return loss;
    } catch (const Error& error) {
      fail("cannot measure {}: {} (--no-check exports without measuring)", what, error.what());
    }
  }

  void measure_before() {
    ModelSource plain = source_;
    plain.adapter.reset();
    const Loss base = loss_of("the base", open_blueprint(plain, config_), quantize_);
    result_.check = {.rows = std::ssize(rows_), .tokens = base.targets, .base = base.mean()};
    if (source_.adapter) {
      result_.check->with_adapter =
          loss_of("the base with the adapter", open_blueprint(source_, config_), quantize_).mean();
    }
  }

  void write(const Path& folder) {
    const Path file = folder / destination_.main_entry();
    if (adapter_) return write_adapter_files(file);
    const ExportProgress progress = [](size_t done, size_t all) {
      show_progress(fmt::format("writing {}/{}", done, all), done == all);
      stop_if_interrupted();
    };
    if (options_.format == "merged") {
      write_model_settings(folder, source_, merged_->config(), codec_, type_.type);
      write_model_weights(folder, *merged_, type_.type, options_.shard_bytes, progress);
    } else {
      write_file(folder / destination_.modelfile_name(), modelfile(codec_, "." / file.filename()));
      write_gguf_model(file, metadata_, *merged_, type_, progress);
    }
    const Json::json_pointer at("/base/weights_fingerprint");
    if (record_.contains(at) && record_.at(at) != noted_->fingerprint())
      warn("{} was trained on other weights than those of {}", source_.adapter->string(), source_.name);
    merged_.reset();
  }

  void write_adapter_files(const Path& file) const {
    write_gguf_adapter(file, *adapter_, config_, type_.type);
    if (source_.is_gguf() && fits_in_modelfile(fs::absolute(source_.folder).string())) {
      write_file(file.parent_path() / destination_.modelfile_name(),
                 modelfile(codec_, fs::absolute(source_.folder), "." / file.filename()));
    } else {
      inform(
          "The adapter needs its base as a GGUF file: `temper export {} -o base.gguf --format gguf{}` makes "
          "that, and a Modelfile to add an ADAPTER line to",
          source_.name, quantize_ ? " --quantize " + result_.base_type : "");
    }
  }

  // Through the same readers as any other model's files.
  void reload(const Path& folder) {
    const Path file = folder / destination_.main_entry();
    ModelSource source = source_;
    source.adapter.reset();
    if (!adapter_) {
      source = find_model(options_.format == "merged" ? folder : file, "", ModelFiles::kAll);
      compare_text(open_codec(source));
    }
    Blueprint model = open_blueprint(source, source.config());
    if (adapter_) model.adapter = read_gguf_adapter(file, config_);
    if (result_.check)
      result_.check->exported = loss_of("the export", model, adapter_ ? quantize_ : std::nullopt).mean();
  }

  // The losses are over the same ids, so they would not show another tokenizer or template.
  void compare_text(const TextCodec& reloaded) const {
    if (sample_chat_prompt(reloaded) != sample_chat_prompt(codec_))
      warn("the export gives a chat other token ids than training did");
    const auto differing = std::ranges::count_if(rows_, [&](const Example& row) {
      const std::string text = codec_.decode(row.ids);
      return reloaded.encode(text) != codec_.encode(text);
    });
    if (differing > 0)
      warn("the export's tokenizer splits {} of the {} held-out rows otherwise", differing, rows_.size());
  }

  const ExportOptions& options_;
  ExportType type_;
  ExportResult result_;
  Destination destination_;
  ModelSource source_;
  Json record_;
  TextCodec codec_;
  DecoderConfig config_;
  std::optional<DType> quantize_;
  std::optional<Adapter> adapter_;     // for gguf-lora
  std::optional<MergedModel> merged_;  // for the other formats
  GgufMetadata metadata_;
  const FingerprintedWeights* noted_ = nullptr;
  std::vector<Example> rows_;
};

}  // namespace

std::optional<double> ExportCheck::gain_kept() const {
  if (!with_adapter || base - *with_adapter < kLossNoise) return std::nullopt;
  return (base - exported) / (base - *with_adapter);
}

std::string ExportCheck::complaint() const {
  const double before = with_adapter.value_or(base);
  if (exported - before < kLossNoise) return "";
  if (!std::isfinite(exported)) return fmt::format("the export's loss is {}: do not use it", exported);
  const std::optional<double> kept = gain_kept();
  if (kept && *kept < kLeastGainKept) {
    return fmt::format("the export has lost {} of the adapter's gain: use a --type with more bits",
                       *kept > 0 ? fmt::format("{:.0f}%", 100 * (1 - *kept)) : "all");
  }
  if (kept || exported < before * kMostLossGrowth) return "";
  return fmt::format("the export's loss is {:.4f} in place of {:.4f}: use a --type with more bits", exported,
                     before);
}

std::optional<ExportResult> export_model(const ExportOptions& options) {
  try {
    return Export(options).run();
  } catch (const ExportInterrupted&) {
    return std::nullopt;
  }
}

}  // namespace temper
