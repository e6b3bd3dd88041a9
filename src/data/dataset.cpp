#include "data/dataset.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "data/json_lines.h"
#include "text/tokenizer/quote.h"

namespace temper {
namespace {

// Other trainers act on these keys, so a row that has one would not be trained as its author meant.
constexpr std::array<std::string_view, 21> kRefusedKeys = {
    "weight",     "sample_weight",   "loss_weight",          "labels", "loss_mask", "input_ids",
    "completion", "completion_mask", "assistant_masks",      "chosen", "rejected",  "system",
    "functions",  "documents",       "chat_template_kwargs", "image",  "images",    "audio",
    "video",      "videos",          "enable_thinking"};

// The first few items of a list that may be long.
class Excerpt {
 public:
  explicit Excerpt(size_t limit) : limit_(limit) {}

  void add(std::string item) {
    if (items_.size() <= limit_ && std::find(items_.begin(), items_.end(), item) == items_.end())
      items_.push_back(std::move(item));
  }
  bool empty() const { return items_.empty(); }

  std::string text() const {
    std::string text;
    for (size_t i = 0; i < items_.size(); ++i)
      text += (i == 0 ? "" : ", ") + (i < limit_ ? items_[i] : "...");
    return text;
  }

 private:
  size_t limit_;
  std::vector<std::string> items_;
};

bool has(const Json& row, const char* key) { return row.contains(key) && !row[key].is_null(); }

[[noreturn]] void fail_on_shape(const Json& row) {
  Excerpt keys(10);
  for (const auto& [key, value] : row.get_ref<const Json::object_t&>())
    keys.add(quote(key) + (value.is_null() ? " (null)" : ""));
  fail("expected a row with either \"text\" or \"messages\", found {}",
       keys.empty() ? "no keys" : keys.text());
}

Example encode_row(const Json& row, const TextCodec& codec, Excerpt& unused_keys) {
  const bool is_chat = has(row, "messages");
  if (is_chat == has(row, "text")) fail_on_shape(row);
  for (const auto& [key, value] : row.get_ref<const Json::object_t&>()) {
    if (value.empty() || key == "text" || key == "messages" || (is_chat && key == "tools")) continue;
    if (std::find(kRefusedKeys.begin(), kRefusedKeys.end(), key) != kRefusedKeys.end())
      fail("the key {} would change what is trained, and is not supported", quote(key));
    unused_keys.add(quote(key));
  }
  if (is_chat) return codec.encode_conversation(row["messages"], row.value("tools", Json()));
  if (!row["text"].is_string()) fail("\"text\": expected a string, found {}", row["text"].type_name());
  return codec.encode_document(row["text"].get_ref<const std::string&>());
}

class DatasetBuilder {
 public:
  DatasetBuilder(const Path& file, const TextCodec& codec, const DatasetOptions& options)
      : name_(file.string()), codec_(codec), max_length_(options.max_length) {}

  void add(const Json& row, int64_t line) {
    try {
      keep(encode_row(row, codec_, unused_keys_), line);
    } catch (const Error& error) {
      fail("{}:{}: {}", name_, line, error.what());
    }
  }

  Dataset finish() {
    if (dataset_.rows_read == 0) fail("{}: the file has no rows", name_);
    if (dataset_.examples.empty()) {
      fail("{}: nothing to train on: no row has {}", name_,
           dataset_.rows_cut > 0
               ? fmt::format("a target in its first {} tokens; raise --max-length", max_length_)
               : "any text or an assistant's message to learn");
    }
    if (!unused_keys_.empty()) warn("{}: these keys are not used: {}", name_, unused_keys_.text());
    report(dataset_.rows_cut, fmt::format("cut to {} tokens", max_length_), cut_lines_);
    report(dataset_.rows_without_targets, "dropped for having no targets", dropped_lines_);
    return std::move(dataset_);
  }

 private:
  void keep(Example example, int64_t line) {
    ++dataset_.rows_read;
    if (std::ssize(example.ids) > max_length_) {
      example.ids.resize(max_length_);
      example.trained.resize(max_length_);
      ++dataset_.rows_cut;
      cut_lines_.add(std::to_string(line));
    }
    if (std::find(example.trained.begin(), example.trained.end(), true) == example.trained.end()) {
      ++dataset_.rows_without_targets;
      dropped_lines_.add(std::to_string(line));
      return;
    }
    example.ids.shrink_to_fit();
    example.trained.shrink_to_fit();
    example.line = line;
    dataset_.examples.push_back(std::move(example));
  }

  void report(int64_t rows, std::string_view what, const Excerpt& lines) const {
    if (rows == 0) return;
    warn("{}: {} of {} rows {} ({} {})", name_, rows, dataset_.rows_read, what, rows == 1 ? "line" : "lines",
         lines.text());
  }

  std::string name_;
  const TextCodec& codec_;
  int64_t max_length_;
  Dataset dataset_;
  Excerpt unused_keys_{20}, cut_lines_{5}, dropped_lines_{5};
};

}  // namespace

Dataset load_dataset(const Path& file, const TextCodec& codec, const DatasetOptions& options) {
  if (options.max_length < 2)
    fail("expected a maximum length of at least 2 tokens, found {}", options.max_length);
  DatasetBuilder builder(file, codec, options);
  read_json_lines(file, [&](const Json& row, int64_t line) { builder.add(row, line); });
  return builder.finish();
}

}  // namespace temper
