#include <fmt/format.h>

#include "base/json.h"
#include "base/quote.h"
#include "cli/commands.h"
#include "data/text/packing.h"
#include "hub/pipelines.h"
#include "jobs/tune.h"
#include "options/train_options.h"
#include "text/tokenizer/tokenizer.h"

namespace temper::cli {
namespace {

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

int preview_images(const PreviewOptions& options, bool json) {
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
          fmt::format("--- {}: {}x{}{}{}{}\n{}\n", item.file, item.size.width, item.size.height,
                      item.flip_x ? ", flip-x" : "", item.flip_y ? ", flip-y" : "",
                      item.repeats > 1 ? fmt::format(", {} times", item.repeats) : "", item.caption)));
    }
  }
  return 0;
}

int preview_rows(const PreviewOptions& options, bool json) {
  const ModelSource source = find_model(options.model, "", ModelFiles::kTokenizer);
  const TextCodec codec = open_codec(source, options.text);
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

int run_preview(const PreviewOptions& options, bool json) {
  const ModelKind kind = has_pipeline_index(options.model) ? ModelKind::kImage : ModelKind::kText;
  PreviewOptions given = options, defaults;
  refuse_other_kinds(OptionTable(given), OptionTable(defaults), kind, options.model);
  return kind == ModelKind::kImage ? preview_images(options, json) : preview_rows(options, json);
}

}  // namespace

Command preview_command() {
  return {"preview", "Show rows or images as the model will see them", run_preview};
}

}  // namespace temper::cli
