#include "jobs/export/export_job.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <numeric>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/json.h"
#include "base/log.h"
#include "jobs/export/destination.h"
#include "jobs/export/joints.h"
#include "jobs/export/mlx_export.h"
#include "jobs/export/staging.h"
#include "jobs/export/type_choice.h"
#include "jobs/export/usage.h"
#include "jobs/export/writers.h"
#include "jobs/train/train_data.h"
#include "jobs/tune.h"
#include "models/language/gguf/gguf_writing.h"
#include "models/language/mlx_config.h"
#include "quant/type_choices.h"
#include "run/run_record.h"
#include "text/files/text_config.h"

namespace temper {
namespace {

struct ExportInterrupted : std::exception {};

void stop_if_interrupted() {
  if (interrupted()) throw ExportInterrupted();
}

ModelSource source_to_export(const ExportOptions& options) {
  ModelSource source = find_model(options.model, options.adapter, ModelFiles::kAll);
  // A template that writes the date must write that of the training, unless the user has set another.
  if (source.record && source.record->text.template_time)
    setenv("SOURCE_DATE_EPOCH", std::to_string(*source.record->text.template_time).c_str(), 0);
  return source;
}

// Rows that lose all their targets are dropped.
void cut_rows(std::vector<Example>& rows, int64_t tokens) {
  for (Example& row : rows) {
    row.ids.resize(std::min<int64_t>(std::ssize(row.ids), tokens));
    row.trained.resize(row.ids.size());
  }
  std::erase_if(rows, [](const Example& row) { return targets_of(row) == 0; });
}

class Export {
 public:
  explicit Export(const ExportOptions& options)
      : options_(options),
        format_(export_format(options.format)),
        types_(format_, options.type),
        destination_(options.output, format_, options.overwrite),
        source_(source_to_export(options)),
        codec_(open_codec(source_, options.text)),
        usage_(source_, codec_, options.sampling),
        config_(source_.config()) {
    if (options.context && options.format != "gguf" && options.format != "mlx")
      throw UsageError("--context goes with --format gguf or mlx");
    if (options.context > config_.context)
      fail("--context {}: the model's context is {} tokens", *options.context, config_.context);
    destination_.refuse_to_replace(source_.folder, source_.adapter);
    check_trained_base(source_, config_);
  }

  ExportResult run() {
    ModelSpec model = open_model(source_, config_);
    quantize_ = resolve_quantization(options_.quantize, source_, model);
    stored_ = stored_quantization(model);
    types_.consider(model, quantize_.has_value());
    if (format_.is_adapter) {
      prepare_adapter(model);
    } else {
      prepare_merge(std::move(model));
    }
    find_rows();
    if (options_.format == "gguf") prepare_gguf();
    if (options_.format == "mlx")
      short_factors_ = takes_short_factors(config_, options_.context,
                                           std::max(longest_row().value_or(0), usage_.longest_row));

    const InterruptWatch watch;
    const Staging staging(destination_.folder());
    if (!rows_.empty()) measure_before();
    announce_base();
    while (!try_type(staging.folder())) staging.clear();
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
    if (const std::string obstacle = ollama_obstacle(config); !obstacle.empty())
      warn("{}, and would compute another model, so no Modelfile is written; use llama.cpp", obstacle);
    if (config.rope.yarn && !config.rope.yarn->truncate)
      inform("llama.cpp rounds the ends of YaRN's ramp, as it does for every file of this model");
    if (config.activation == ops::Activation::kGelu)
      inform(
          "llama.cpp computes this model's GELU by its tanh approximation, which is off by less than 0.0005");
  }

  void check_fits(const DecoderConfig& config) const {
    if (format_.is_mlx()) check_fits_mlx(source_, config, codec_);
    if (!format_.is_folder) check_fits_gguf(config);
  }

  void prepare_adapter(const ModelSpec& model) {
    if (!model.adapter) fail("{} has no adapter: give a run folder, or --adapter", options_.model);
    if (!model.adapter->whole_modules.empty()) {
      fail("{}: the adapter replaces {}, which {} adapter cannot do; use --format {}",
           source_.adapter->string(), fmt::join(model.adapter->whole_modules, " and "),
           format_.is_mlx() ? "mlx-lm's" : "a GGUF", format_.is_mlx() ? "mlx" : "gguf");
    }
    check_fits(model.config);
    result_.adapted_tensors = std::ssize(lora_pairs(*model.adapter, config_));
    adapter_ = model.adapter;
  }

  void prepare_merge(ModelSpec model) {
    const MergedModel merged(std::move(model), quantize_, types_.fidelity(), options_.device.threads);
    result_.adapted_tensors = merged.adapted_tensors();
    check_fits(merged.config());
    if (config_.multimodal) inform("Only the language model is exported, so the export takes no images");
    if (config_.tied_embeddings && !merged.config().tied_embeddings)
      inform("The head and the embeddings differ, so the export unties them");
  }

  void find_rows() {
    if (!options_.check) return;
    if (!options_.valid.empty()) {
      rows_ = load_dataset(options_.valid, codec_,
                           dataset_options(options_.max_length, config_.context, options_.read, true,
                                           options_.device.threads))
                  .examples;
      return;
    }
    try {
      if (!source_.record)
        fail("{} is not a run with held-out rows", source_.adapter.value_or(options_.model));
      CheckRows rows = rows_to_check(source_);
      rows_ = std::move(rows.examples);
      held_out_ = rows.held_out;
    } catch (const Error& error) {
      warn("the export's loss is not measured ({}): give some rows with --valid FILE", error.what());
    }
  }

  std::optional<int64_t> longest_row() const {
    return rows_.empty() ? std::nullopt : std::optional(count(rows_of(rows_)).longest);
  }

  void prepare_gguf() {
    const std::optional<int64_t> longest = longest_row();
    const int64_t context = stated_gguf_context(config_, options_.context, longest);
    metadata_ = naming(source_.name, [&] {
      return gguf_metadata(Path(options_.output).stem().string(), config_, codec_, context);
    });
    usage_.add_to(metadata_);
    check_splits("llama.cpp", tokenizer_in_llama_cpp(metadata_));

    // No type would mend what differs beyond the window.
    const std::optional<int64_t> window = window_that_gguf_lacks(config_);
    if (!window || longest <= window) return;
    inform("The export is measured on the first {} tokens of each row", *window);
    cut_rows(rows_, *window);
    if (rows_.empty()) warn("the export's loss is not measured, as those have no targets");
  }

  // An export that reads prompts otherwise than the tune did is written only if its type was asked for.
  void object_to_text(const std::string& complaint) const {
    if (!types_.is_given() && source_.adapter) {
      fail(
          "{}, so the export would answer otherwise than the tune: use another --format, or give a --type to "
          "write it all the same",
          complaint);
    }
    warn("{}", complaint);
  }

  void check_splits(const char* reader, const Tokenizer& tokenizer) const {
    const SplitCheck check = compare_splits(codec_, tokenizer, rows_);
    if (check.complaint.empty()) return;
    const std::string complaint = fmt::format("{} {}", reader, check.complaint);
    check.is_common ? object_to_text(complaint) : warn("{}", complaint);
  }

  // Only one model is loaded at a time.
  Measurement measured(const std::string& what, const ModelSpec& model, std::optional<DType> quantize) const {
    inform("Measuring {}", what);
    PlanOptions plan = options_.plan;
    plan.quantize = quantize;
    try {
      Measurement measurement = measure(*open_device(options_.device), model, rows_of(rows_), plan);
      stop_if_interrupted();
      return measurement;
    } catch (const Error& error) {
      const bool needs_more_memory = has_two_bases() && !quantize && !result_.check;
      fail(error.code(), "cannot measure {}: {} (--no-check exports without measuring{})", what, error.what(),
           needs_more_memory
               ? fmt::format(", and --quantize {} leaves the originals out", quantization_name(quantize_))
               : "");
    }
  }

  Measurement measured_base() const {
    ModelSource plain = source_;
    plain.set_adapter(std::nullopt);
    return measured("the base", open_model(plain, config_), quantize_);
  }

  void measure_before() {
    before_ = measured_base();
    ExportCheck check{.rows = std::ssize(rows_),
                      .tokens = std::ssize(before_.likeliest),
                      .base = before_.loss,
                      .held_out = held_out_,
                      .in_bf16 = before_.in_bf16};
    if (source_.adapter) {
      before_ = measured("the base with the adapter", open_model(source_, config_), quantize_);
      check.with_adapter = before_.loss;
      if (has_two_bases()) choose_base(check);
    }
    result_.check = check;
    types_.consider_activations(before_.largest_activation);
  }

  bool has_two_bases() const { return quantize_ && options_.quantize.empty(); }

  // Quantisation's error also harms text that the rows do not show, so the originals need not be better on
  // them: it is enough that they keep the tune.
  void choose_base(ExportCheck& check) {
    Measurement originals =
        measured("the original weights with the adapter", open_model(source_, config_), std::nullopt);
    ExportCheck on_originals = check;
    on_originals.exported = originals.loss;
    const bool keep_the_tune = on_originals.complaint().empty();
    inform(
        "The adapter's loss is {:.4f} on the original weights and {:.4f} on the {} ones that it was trained "
        "on: {}",
        originals.loss, before_.loss, quantization_name(quantize_),
        keep_the_tune ? "the originals are taken, as they keep the tune and have no quantisation error"
                      : "those are taken, as the originals lose the tune");
    if (!keep_the_tune) return;
    quantize_.reset();
    before_ = std::move(originals);
    check.base = measured_base().loss;
    check.with_adapter = before_.loss;
  }

  void announce_base() {
    result_.base_type = quantization_name(quantize_ ? quantize_ : stored_);
    if (adapter_) return;
    if (has_two_bases() && rows_.empty())
      inform(
          "Without a measurement, only the weights that the adapter was trained on are known to keep the "
          "tune");
    const std::string base =
        result_.base_type == "none"
            ? fmt::format("the weights of {} as they are stored", source_.name)
            : fmt::format("the decoded {} weights of {}", result_.base_type, source_.name);
    if (source_.adapter) {
      inform("Merging {} tensors of the adapter into {}", result_.adapted_tensors, base);
    } else {
      inform("There is no adapter: converting {}", base);
    }
  }

  // Writes and checks the export. False if another type is to be tried.
  bool try_type(const Path& folder) {
    result_.type = types_.current().name;
    try {
      adapter_ ? write_adapter_files(folder) : write_model(folder);
    } catch (const NarrowTypeError& error) {
      types_.widen(error.what());
      return false;
    }
    if (options_.check) reload(folder);
    const std::string complaint = result_.check ? result_.check->complaint() : "";
    if (complaint.empty()) return true;
    if (types_.refine(complaint)) return false;
    result_.warning = fmt::format("the export {}: {}", complaint, types_.advice());
    return true;
  }

  void write_modelfile(const Path& folder, const Path& model, const Path& adapter = {}) const {
    if (ollama_obstacle(config_).empty())
      write_file(folder / destination_.modelfile_name(), modelfile(usage_, model, adapter));
  }

  void write_model(const Path& folder) const {
    MergedModel merged(open_model(source_, config_), quantize_, types_.fidelity(), options_.device.threads);
    const ExportProgress progress = [](size_t done, size_t all) {
      show_progress(fmt::format("writing {}/{}", done, all), done == all);
      stop_if_interrupted();
    };
    const ExportType& type = types_.current();
    if (options_.format == "merged") {
      write_model_settings(folder, source_, usage_,
                           model_settings(source_, merged.config(), codec_, type.type));
      write_model_weights(folder, merged, type.type, options_.shard_bytes, progress);
    } else if (format_.is_mlx()) {
      write_mlx_folder(folder, source_, merged, usage_, {type.type, short_factors_, options_.shard_bytes},
                       progress);
    } else {
      write_modelfile(folder, Path(".") / destination_.main_entry());
      write_gguf_model(folder / destination_.main_entry(), metadata_, merged, type, progress);
    }
  }

  // llama.cpp and mlx-lm take the template from the base, and never from an adapter. Empty if that one will
  // do.
  Path write_adapter_template(const Path& folder) const {
    if (!codec_.has_chat_template()) return {};
    const std::string text = usage_.exported(*codec_.config().chat_template);
    if (text == codec_.chat_template_source() && !codec_.options().chat_template) return {};
    write_file(folder / destination_.template_name(), text);
    return (destination_.folder() / destination_.template_name()).lexically_normal();
  }

  // The options with which `export` makes a base for the adapter.
  std::string base_options(const Path& chat_template) const {
    return (quantize_ ? " --quantize " + result_.base_type : "") +
           (chat_template.empty() ? "" : " --chat-template " + chat_template.string());
  }

  void write_adapter_files(const Path& folder) const {
    const Path chat_template = write_adapter_template(folder);
    format_.is_mlx() ? write_mlx_lora(folder, chat_template) : write_gguf_lora(folder, chat_template);
  }

  std::string_view why_mlx_needs_another_base(const Path& chat_template) const {
    if (quantize_) return "the tune is for quantised weights";
    if (!mlx_loads_base(source_, config_, stored_))
      return "mlx-lm may refuse or misread the base's own files";
    return chat_template.empty() ? "" : "mlx-lm takes no chat template or system message from an adapter";
  }

  void write_mlx_lora(const Path& folder, const Path& chat_template) const {
    Adapter adapter = *adapter_;
    adapter.base_model = source_.name;
    adapter.base_revision = source_.revision;
    write_mlx_adapter(folder, adapter, mlx_base(config_), types_.current().type);
    const std::string_view reason = why_mlx_needs_another_base(chat_template);
    if (reason.empty()) {
      inform("Use it with `mlx_lm.generate --model {} --adapter-path {}`", source_.name, options_.output);
    } else {
      warn("{}: use the adapter on the folder that `temper export {} -o base --format mlx{}` makes", reason,
           source_.name, base_options(chat_template));
    }
  }

  void write_gguf_lora(const Path& folder, const Path& chat_template) const {
    if (!chat_template.empty()) {
      inform(
          "A GGUF adapter holds no chat template or system message: give llama.cpp --chat-template-file {}",
          chat_template);
    }
    write_gguf_adapter(folder / destination_.main_entry(), *adapter_, config_, types_.current().type);
    if (source_.is_gguf() && fits_in_modelfile(fs::absolute(source_.folder).string())) {
      write_modelfile(folder, fs::absolute(source_.folder), Path(".") / destination_.main_entry());
    } else {
      inform(
          "The adapter needs its base as a GGUF file: `temper export {} -o base.gguf --format gguf{}` "
          "makes that, and a Modelfile to add an ADAPTER line to",
          source_.name, base_options(chat_template));
    }
  }

  // Through the same readers as any other model's files.
  void reload(const Path& folder) {
    const Path file = folder / destination_.main_entry();
    ModelSource source = source_;
    source.set_adapter(std::nullopt);
    if (!adapter_) {
      source = find_model(format_.is_folder ? folder : file, "", ModelFiles::kAll);
      compare_text(open_codec(source));
    }
    ModelSpec model = open_model(source, source.config());
    if (adapter_)
      model.adapter =
          format_.is_mlx() ? read_adapter(folder, config_) : read_gguf_adapter(file, *adapter_, config_);
    if (!result_.check) return;
    const Measurement after = measured("the export", model, adapter_ ? quantize_ : std::nullopt);
    result_.check->exported = after.loss;
    result_.check->other_tokens =
        std::transform_reduce(after.likeliest.begin(), after.likeliest.end(), before_.likeliest.begin(),
                              int64_t{0}, std::plus(), std::not_equal_to());
  }

  void compare_text(const TextCodec& reloaded) const {
    if (sample_chat_prompt(reloaded) != sample_chat_prompt(codec_))
      object_to_text("the export gives a chat other token ids than training did");
    if (format_.is_folder) check_splits("the export's tokenizer", reloaded.tokenizer());
  }

  const ExportOptions& options_;
  ExportFormat format_;
  TypeChoice types_;
  ExportResult result_;
  Destination destination_;
  ModelSource source_;
  TextCodec codec_;
  Usage usage_;
  DecoderConfig config_;
  std::optional<DType> stored_;     // if the base's projections are quantised in its files
  std::optional<DType> quantize_;   // or else are to be, under the adapter
  std::optional<Adapter> adapter_;  // if it is exported alone
  GgufMetadata metadata_;
  bool short_factors_ = false;  // as in MlxFolderOptions
  std::vector<Example> rows_;
  bool held_out_ = true;
  Measurement before_;  // of what the export is made from
};

}  // namespace

std::optional<ExportResult> export_model(const ExportOptions& options) {
  try {
    return Export(options).run();
  } catch (const ExportInterrupted&) {
    return std::nullopt;
  }
}

}  // namespace temper
