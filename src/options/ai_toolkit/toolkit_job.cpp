#include "options/ai_toolkit/toolkit_job.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "base/integers.h"
#include "base/strings.h"
#include "checkpoints/adapter.h"
#include "options/ai_toolkit/toolkit_keys.h"
#include "options/ai_toolkit/toolkit_section.h"

namespace temper {
namespace toolkit {
namespace {

constexpr size_t kMaxNameBytes = 255;

bool is_one_of(const std::string& word, std::initializer_list<std::string_view> words) {
  return std::find(words.begin(), words.end(), word) != words.end();
}

std::string path_in(const Value& value) {
  const std::string path = value.text();
  if (path.empty()) value.refuse("the value is empty");
  const auto home = environment("HOME");
  return home && path.starts_with("~/") ? *home + path.substr(1) : path;
}

std::string optional_path(Section& section, const char* key, const char* flag) {
  const auto value = section.get(key, flag);
  return value && !value->is_off() ? path_in(*value) : "";
}

class ProcessReader {
 public:
  ProcessReader(JobState& job, TrainOptions& options) : job_(job), o_(options) {}

  void read_file(Section file) {
    if (const Value kind = file.require("job"); !kind.equals("extension"))
      kind.refuse_unsupported("only extension is");
    Section config = Section::as_top(file.require("config"));
    const Value name = config.require("name");
    if (name.text().empty() || name.text().size() > kMaxNameBytes) name.refuse("wanted a folder's name");
    job_.name = name.text();
    const Value list = config.require("process");
    const std::vector<Value> processes = list.items();
    if (processes.size() != 1) list.refuse(fmt::format("wanted one process, got {}", processes.size()));
    read_process(Section::as_top(processes.front()));
    config.finish(kConfigKeys);
    file.finish(kFileKeys);
  }

 private:
  void read_process(Section process) {
    const Value type = process.require("type");
    if (!is_one_of(type.text(), {"sd_trainer", "diffusion_trainer", "ui_trainer"}))
      type.refuse_unsupported("sd_trainer and diffusion_trainer are");
    const std::string name = process.text("name", job_.name);
    if (const auto folder = process.get("training_folder"))
      o_.output = (Path(path_in(*folder)) / name).string();
    o_.resume = !job_.flags.contains("--overwrite");
    o_.valid = "0";
    o_.seed = process.whole("training_seed", 0, 0, 0x1p53);
    o_.image.trigger = process.text("trigger_word");

    read_model(Section(process.require("model")));
    if (!process.get("network"))
      type.refuse("without 'network' the whole model would be trained, and only LoRAs are supported");
    read_network(process.section("network"));
    read_datasets(process.require("datasets"));
    Section save = process.section("save");
    o_.save_every = save.whole("save_every", 1000, 0, kMaxCount);
    save.finish(kSaveKeys);
    read_samples(process.section("sample"), family_, o_.image);
    read_train(process.section("train"));
    process.finish(kProcessKeys);
  }

  void read_model(Section model) {
    const Value name = model.require("name_or_path");
    o_.model = path_in(name);
    const bool is_flux = model.flag("is_flux");
    if (const auto arch = model.get("arch")) {
      const std::string family = arch->text().substr(0, arch->text().find(':'));
      if (family != "flux" && family != "zimage") arch->refuse_unsupported("flux and zimage are");
      family_ = family == "flux" ? &flux_family() : &z_image_family();
    } else if (!is_flux) {
      name.refuse("only FLUX.1 and Z-Image are supported, with 'arch: flux' or 'arch: zimage' beside this");
    }
    if (const auto extras = model.get("extras_name_or_path");
        extras && !extras->is_off() && extras->text() != name.text())
      extras->refuse_unsupported("every part must come from name_or_path");
    o_.image.helper = optional_path(model, "assistant_lora_path", "--helper-adapter");
    if (o_.image.helper.empty()) o_.image.helper = "none";
    o_.image.family = family_;
    read_quantization(model);
    model.finish(kModelKeys);
  }

  void read_quantization(Section& model) {
    const auto quantize = model.get("quantize", "--quantize");
    const auto given = model.get("qtype", "--quantize");
    o_.quantize = "none";
    if (!quantize || !quantize->flag()) return;
    const Value type = given.value_or(quantize->part("qfloat8"));
    if (is_one_of(type.text(), {"qfloat8", "float8", "int8", "qint8", "uint8", "convrot8"})) {
      o_.quantize = "int8";
    } else if (is_one_of(type.text(),
                         {"nf4", "int4", "qint4", "uint4", "nvfp4", "convrot4", "convrotint4"})) {
      o_.quantize = "nf4";
    } else {
      type.refuse_unsupported("types of 8 and 4 bits are, or give --quantize");
    }
    if (type.text() != o_.quantize) type.note(fmt::format("{} becomes {}", type.text(), o_.quantize));
  }

  void read_network(Section network) {
    o_.rank = network.whole("rank", network.whole("linear", 4, 1, kMaxRank), 1, kMaxRank);
    for (const char* key : {"linear_alpha", "alpha"}) {
      const auto alpha = network.get(key, "--alpha");
      if (alpha && alpha->real(0, 1e12) != static_cast<double>(*o_.rank))
        alpha->note("alpha is the rank for these models, as in ai-toolkit");
    }
    o_.adapter = optional_path(network, "pretrained_lora_path", "--adapter");
    Section arguments = network.section("network_kwargs");
    const auto only = arguments.get("only_if_contains", "--only-modules");
    o_.image.only_modules = module_names(only);
    if (only && o_.image.only_modules.empty()) only->refuse("an empty list leaves nothing to train");
    o_.image.skip_modules = module_names(arguments.get("ignore_if_contains", "--skip-modules"));
    arguments.finish(kNetworkArgumentKeys);
    network.finish(kNetworkKeys);
  }

  static std::set<std::string> module_names(const std::optional<Value>& list) {
    std::set<std::string> names;
    for (const Value& item : list ? list->items() : std::vector<Value>()) names.insert(item.text());
    return names;
  }

  void read_datasets(const Value& list) {
    std::vector<ImageSet> sets;
    for (const Value& item : list.items()) sets.push_back(read_dataset(Section(item)));
    if (sets.empty()) list.refuse("the list is empty");
    if (sets.size() > 1 && job_.flags.contains("DATA")) {
      list.note("the folder on the command line replaces them all, with the first one's settings");
      sets.resize(1);
    }
    o_.image.set = sets.front();
    o_.data = sets.front().folder.string();
    if (sets.size() > 1) o_.image.sets = sets;
  }

  ImageSet read_dataset(Section dataset) {
    ImageSet set{.resolutions = {512}, .folder_names = false};
    dataset.get("folder_path");
    const auto other_name = dataset.get("dataset_path");
    if (!job_.flags.contains("DATA"))
      set.folder = path_in(other_name ? *other_name : dataset.require("folder_path"));
    if (const auto list = dataset.get("resolution", "--resolution")) {
      set.resolutions.clear();
      for (const Value& item : list->items())
        set.resolutions.push_back(item.whole(kMinImageSide, kMaxImageSide));
      if (set.resolutions.empty()) list->refuse("the list is empty");
    }
    for (const char* key : {"caption_ext", "caption_type"}) {
      if (const std::string extension = dataset.text(key); !extension.empty())
        set.caption_extension = extension;
    }
    set.default_caption = dataset.text("default_caption");  // ai-toolkit trains on images that have none
    set.trigger = dataset.text("trigger_word");
    set.caption_dropout = dataset.real("caption_dropout_rate", 0, 0, 1);
    set.repeats = dataset.whole("num_repeats", 1, 1, kMaxRepeats);
    set.flip_x = dataset.flag("flip_x");
    set.flip_y = dataset.flag("flip_y");
    for (const char* key : {"cache_latents", "cache_latents_to_disk"}) always_cached(dataset, key);
    caches_text_ = always_cached(dataset, "cache_text_embeddings") || caches_text_;
    dataset.finish(kDatasetKeys);
    return set;
  }

  // Returns whether the job asks for it.
  static bool always_cached(Section& section, const char* key) {
    const auto value = section.get(key);
    if (value && !value->flag()) value->list_as_not_honoured();
    return value && value->flag();
  }

  void read_train(Section train) {
    o_.steps = train.whole("steps", 1000, 1, kMaxCount);
    o_.learning_rate = train.real("lr", 1e-6, 0, 10);
    read_optimizer(train);
    read_schedule(train);
    read_batches(train);
    o_.image.timesteps = "sigmoid";
    if (const auto type = train.get("timestep_type", "--timesteps")) {
      o_.image.timesteps = is_one_of(type->text(), {"flux_shift", "lumina2_shift"}) ? "shift" : type->text();
      if (!is_one_of(o_.image.timesteps, {"sigmoid", "linear", "shift", "weighted"}))
        type->refuse_unsupported("sigmoid, linear, shift and weighted are");
    }
    o_.image.guidance = train.real("cfg_scale", 1, 0, kMaxGuidance);
    if (const auto bypass = train.get("bypass_guidance_embedding");
        bypass && bypass->flag() && family_ == &flux_family())
      bypass->refuse_unsupported("it is meant for Flex.1; leave it out");
    caches_text_ = always_cached(train, "cache_text_embeddings") || caches_text_;
    if (const auto unload = train.get("unload_text_encoder"); unload && unload->flag() && !caches_text_)
      unload->refuse(
          "without cache_text_embeddings, ai-toolkit would leave out every caption; --caption-dropout 1 does "
          "that");

    Section average = train.section("ema_config");
    const double decay = average.real("ema_decay", 0.999, 0, kMaxEmaDecay);
    o_.image.ema_decay = average.flag("use_ema") ? decay : 0;
    average.finish(kAverageKeys);
    o_.image.skip_first_sample = train.flag("skip_first_sample");
    if (train.flag("disable_sampling")) o_.image.samples.clear();
    train.finish(kTrainKeys);
  }

  void read_optimizer(Section& train) {
    const auto given = train.get("optimizer", "--optimizer");
    const std::string name = given ? ascii_lower(given->text()) : "adamw";
    if (!is_one_of(name, {"adamw", "adamw8bit", "adamw8", "adam", "adam8bit", "adam8"}))
      given->refuse_unsupported("adamw and adamw8bit are");
    o_.plan.eight_bit_moments = name.find('8') != std::string::npos;
    o_.optimizer.epsilon = 1e-6;
    o_.optimizer.max_grad_norm = train.real("max_grad_norm", 1, 0, 1e9);
    o_.optimizer.weight_decay = name == "adamw" || name == "adamw8bit" ? 0.01 : 0;
    Section parameters = train.section("optimizer_params");
    if (const auto decay = parameters.get("weight_decay", "--weight-decay")) {
      o_.optimizer.weight_decay = decay->real(0, 1e3);
      if (o_.optimizer.weight_decay > 0 && (name == "adam" || name == "adam8bit"))
        decay->refuse_unsupported("weights decay only as in adamw");
    }
    if (const auto betas = parameters.get("betas")) {
      const std::vector<Value> pair = betas->items();
      if (pair.size() != 2) betas->refuse("wanted two numbers");
      o_.optimizer.beta1 = pair[0].real(0, 0.999999);
      o_.optimizer.beta2 = pair[1].real(0, 0.999999);
    }
    o_.optimizer.epsilon = parameters.real("eps", o_.optimizer.epsilon, 1e-30, 1);
    parameters.finish(kOptimizerKeys);
  }

  void read_schedule(Section& train) {
    const auto given = train.get("lr_scheduler", "--schedule");
    const std::string name = given ? given->text() : "constant";
    // Its "linear" is PyTorch's LinearLR, which rises.
    if (!is_one_of(name, {"constant", "constant_with_warmup", "cosine"}))
      given->refuse_unsupported("constant, constant_with_warmup and cosine are");
    o_.schedule = name == "cosine" ? name : "constant";
    Section parameters = train.section("lr_scheduler_params");
    const auto warmup = parameters.get("num_warmup_steps", "--warmup");
    if (name == "constant_with_warmup") {
      o_.warmup = warmup ? warmup->whole(0, kMaxCount) : 1000;
    } else {
      if (warmup && !warmup->is_off())
        warmup->refuse("it needs 'lr_scheduler: constant_with_warmup', or give --warmup");
      o_.warmup = 0;
    }
    parameters.finish(kScheduleKeys);
  }

  void read_batches(Section& train) {
    const int64_t size = train.whole("batch_size", 1, 1, 4096);
    int64_t batches = train.whole("gradient_accumulation", 1, 1, 4096);
    // The older key counts each batch as a step.
    const auto older = train.get("gradient_accumulation_steps");
    if (older && !older->equals("1")) {
      if (batches > 1) older->refuse("it cannot go with gradient_accumulation");
      batches = older->whole(1, 4096);
      for (int64_t* steps :
           {&*o_.steps, &*o_.warmup, &*o_.save_every, &o_.image.sample_every, &o_.image.sample_from})
        *steps = ceil_div(*steps, batches);
      older->note(fmt::format(
          "{0} of the job's steps are one step here, so its counts of steps are divided by {0}", batches));
    }
    o_.batch_size = size * batches;
    if (job_.flags.contains("--batch-size")) return;
    // ai-toolkit sums the batches' gradients, where we take their mean. Only these two see the difference.
    o_.optimizer.max_grad_norm /= static_cast<double>(batches);
    o_.optimizer.epsilon /= static_cast<double>(batches);
  }

  JobState& job_;
  TrainOptions& o_;
  const ImageFamily* family_ = &flux_family();
  bool caches_text_ = false;
};

}  // namespace
}  // namespace toolkit

bool is_toolkit_job(const std::string& text, const std::string& source) {
  const YAML::Node file = load_job(text, source);
  return file.IsMap() && (file["job"] || file["config"]);
}

std::vector<std::string> read_toolkit_job(const std::string& text, const std::string& source,
                                          const std::set<std::string>& flags, TrainOptions& options) {
  toolkit::JobState job{.source = source, .flags = flags};
  const YAML::Node file = load_job(text, source);
  toolkit::ProcessReader(job, options)
      .read_file(toolkit::Section({job, file, "", place_of(source, file.Mark())}));
  if (!job.not_honoured.empty()) {
    job.notes.insert(job.notes.begin(), fmt::format("{}: these keys are not honoured: {}", source,
                                                    fmt::join(job.not_honoured, ", ")));
  }
  return job.notes;
}

}  // namespace temper
