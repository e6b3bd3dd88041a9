// train, eval, preview and tokenize.

#include <fmt/ranges.h>

#include <cmath>

#include "base/error.h"
#include "base/escape.h"
#include "base/interrupt.h"
#include "base/json.h"
#include "cli/commands.h"
#include "data/text/dataset.h"
#include "data/text/packing.h"
#include "hub/pipelines.h"
#include "jobs/train/train_job.h"
#include "jobs/tune.h"
#include "ranks/launcher.h"
#include "text/tokenizer/tokenizer.h"

namespace temper::cli {
namespace {

constexpr int64_t kMaxTokenizeBytes = 256 * kMiB;

struct Span {
  std::string text;
  bool trained;
};

// Each span is what its tokens add to the text before them, so that the spans joined are the row's text.
std::vector<Span> spans_of(const Example& example, const TextCodec& codec) {
  std::vector<Span> spans;
  Detokenizer detokenizer(codec.tokenizer().decoder(), false);
  std::string text;  // so far
  size_t shown = 0;
  for (size_t end = 1; end <= example.ids.size(); ++end) {
    if (const auto spelling = codec.tokenizer().spelling(example.ids[end - 1]))
      text += detokenizer.push(*spelling);
    if (end < example.ids.size() && example.trained[end] == example.trained[end - 1]) continue;
    const size_t settled = text.size();
    text += Detokenizer(detokenizer).finish();  // what it holds back belongs to this span
    spans.push_back({text.substr(std::min(shown, text.size())), example.trained[end - 1]});
    shown = text.size();
    text.resize(settled);
  }
  return spans;
}

int preview_images(const DataOptions& options, bool json) {
  if (options.max_length || !options.read.columns.empty() ||
      options.read.text_rows != ReadOptions().text_rows)
    throw UsageError("a preview of images takes no --max-length, --columns or --text-rows");
  ImageSet set = options.image.set;
  set.folder = options.data;
  for (const ImageItem& item :
       list_images({set}, {.trigger = options.image.trigger, .skip_bad = options.read.skip_bad_rows})) {
    if (json) {
      print_json({{"file", item.file.string()},
                  {"width", item.size.width},
                  {"height", item.size.height},
                  {"flip_x", item.flip_x},
                  {"flip_y", item.flip_y},
                  {"repeats", item.repeats},
                  {"caption", item.caption}});
    } else {
      print(escape_controls(
          fmt::format("--- {}: {}x{}{}{}{}\n{}\n", item.file.string(), item.size.width, item.size.height,
                      item.flip_x ? ", flip-x" : "", item.flip_y ? ", flip-y" : "",
                      item.repeats > 1 ? fmt::format(", {} times", item.repeats) : "", item.caption)));
    }
  }
  return 0;
}

}  // namespace

int run_train(const TrainOptions& given, bool json) {
  return run_on_ranks([&](Ranks& ranks) {
    TrainOptions options = given;
    options.ranks = &ranks;
    if (options.dry_run) {
      dry_run(options, [&](const auto&... plan) { print_plan(plan..., json); });
      return 0;
    }
    if (options.output.empty()) throw UsageError("--output is required");
    std::signal(SIGPIPE, SIG_IGN);  // a run outlives the reader of its progress
    const TrainResult result = train(options);
    if (json && ranks.leads()) {
      Json summary = to_json(result);
      summary["run"] = options.output;
      print_json(summary);
    }
    return result.interrupted ? kInterruptedStatus : 0;
  });
}

int run_eval(const DataOptions& options, bool json) {
  const ModelSource source = find_model(options.model.model, options.model.adapter, ModelFiles::kAll);
  const DecoderConfig config = source.config();
  const Dataset data = load_dataset(options.data, open_codec(source, options.model.text),
                                    dataset_options(options.max_length, config.context, options.read, true));
  const ModelSpec model = open_model(source, config);
  const Loss loss = evaluate(*open_device(options.model.device), model, rows_of(data.examples),
                             plan_options(options.model, source, model));
  if (json) {
    print_json({{"loss", loss.mean()},
                {"tokens", loss.targets},
                {"rows", data.examples.size()},
                {"rows_cut", data.rows_cut},
                {"targets_cut", data.targets_cut},
                {"length_needed", data.length_needed}});
  } else {
    print(fmt::format("loss {:.4f} (perplexity {:.2f}) over {} target tokens in {} rows\n", loss.mean(),
                      std::exp(loss.mean()), loss.targets, data.examples.size()));
  }
  return 0;
}

int run_preview(const DataOptions& options, bool json) {
  if (has_pipeline_index(options.model.model)) return preview_images(options, json);
  if (!options.image.first_given.empty())
    throw UsageError(options.image.first_given + " is only for image models");
  const ModelSource source = find_model(options.model.model, "", ModelFiles::kTokenizer);
  const TextCodec codec = open_codec(source, options.model.text);
  const Dataset data = load_dataset(
      options.data, codec, dataset_options(options.max_length, source.stated_context(), options.read));
  auto origin = data.sources.begin();
  for (size_t i = 0; i < data.examples.size(); ++i) {
    const Example& example = data.examples[i];
    while (origin->end <= i) ++origin;
    std::string marked;
    std::vector<std::string> trained;
    Json spans = Json::array();
    for (const Span& span : spans_of(example, codec)) {
      const std::string shown = escape_controls(span.text, U"⟦⟧");  // a row's own are not our marks
      marked += span.trained ? "⟦" + shown + "⟧" : shown;
      if (span.trained) trained.push_back(span.text);
      spans.push_back({{"text", span.text}, {"trained", span.trained}});
    }
    if (json) {
      print_json({{"line", example.line},
                  {"ids", example.ids},
                  {"text", codec.decode(example.ids)},
                  {"trained", trained},
                  {"spans", spans},
                  {"file", origin->file.string()}});
    } else {
      print(fmt::format("--- {}line {}: {} tokens, {} ⟦trained⟧\n{}\n",
                        origin->file == options.data ? "" : escape_controls(origin->file.string()) + ", ",
                        example.line, example.ids.size(), targets_of(example), marked));
    }
  }
  return 0;
}

int run_tokenize(const std::string& model, bool json) {
  const TextCodec codec = open_codec(find_model(model, "", ModelFiles::kTokenizer));
  const std::string text = read_stream(stdin, "standard input", kMaxTokenizeBytes);
  const std::vector<int32_t> ids = naming("standard input", [&] { return codec.encode(text); });
  if (json) {
    print_json({{"ids", ids}});
  } else {
    print(fmt::format("{}\n", fmt::join(ids, " ")));
  }
  return 0;
}

}  // namespace temper::cli
