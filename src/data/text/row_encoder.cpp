#include "data/text/row_encoder.h"

#include "base/error.h"
#include "base/log.h"
#include "base/quote.h"
#include "base/strings.h"
#include "text/chat/thinking.h"

namespace temper {
namespace {

// Other trainers act on these keys, so a row that has one and does not use it would not be trained as its
// author meant.
constexpr std::string_view kRefusedKeys[] = {
    "weight",     "sample_weight",   "loss_weight",          "labels", "loss_mask", "input_ids",
    "completion", "completion_mask", "assistant_masks",      "chosen", "rejected",  "system",
    "functions",  "documents",       "chat_template_kwargs", "image",  "images",    "audio",
    "video",      "videos",          "enable_thinking"};

}  // namespace

RowEncoder::RowEncoder(const TextCodec& codec, std::string_view columns)
    : codec_(codec), columns_(parse_columns(columns).fields), marks_(parse_columns(columns).good) {
  check_columns(columns_);
}

void RowEncoder::prepare(const Json& row, RowDraft& draft) const {
  RowFields fields = draft.fields.prepare([&] { return RowFields(row, columns_); });
  if (marks_.is_passed_over(row)) return;
  fields.check_nothing_lost();
  draft.loses_nothing = true;
  if (fields.is_empty_pair()) return;
  draft.drops_input = inputs_ != Inputs::kApart && input_of(fields) == Inputs::kInPrompts;
  if (draft.drops_input) fields.drop("input");
  draft.encoded.prepare([&] { return encode_shape(fields, codec_); });
}

std::vector<Example> RowEncoder::encode(const Json& row, RowDraft& draft) {
  RowFields& fields = draft.fields.get([&] { return RowFields(row, columns_); });
  std::vector<const RowMember*> spare = fields.spare();
  if (marks_.is_bad(row, spare, fields)) return {};
  if (!draft.loses_nothing) fields.check_nothing_lost();
  for (const RowMember* member : spare) {
    if (columns_.empty() && is_one_of(plain_name(member->first), kRefusedKeys)) {
      fail("the key {} would change what is trained, and is not supported; {} leaves it out",
           quote(member->first), columns_flag(fields.keys()));
    }
  }
  // A spreadsheet's row of totals or units has neither a prompt nor an answer, and so no targets.
  if (fields.is_empty_pair()) return {Example()};
  if (drop_repeated_input(fields) != draft.drops_input) draft.encoded = {};
  EncodedRow& encoded = draft.encoded.get([&] { return encode_shape(fields, codec_); });

  for (const RowMember* member : spare) unused_keys_.add(quote(member->first));
  if (fields.was_renamed()) renamings_.add(columns_flag(fields.keys()));
  if (shapes_.empty()) shared_system_ = encoded.system;
  if (shared_system_ != encoded.system) shared_system_.reset();
  all_start_as_developer_ = all_start_as_developer_ && encoded.starts_as_developer;
  if (fields.shape() != RowShape::kText && codec_.has_chat_template()) note_kwargs(encoded.kwargs);
  const bool lacks_template = fields.shape() != RowShape::kText && !codec_.has_chat_template();
  shapes_.add(fmt::format("{}{}", name_of(fields.shape()), lacks_template ? " with no chat template" : ""));
  return std::move(encoded.examples);
}

void RowEncoder::note_kwargs(const Json& kwargs) {
  if (shared_kwargs_.is_null()) shared_kwargs_ = kwargs;
  Json shared = Json::object();
  for (const auto& [name, value] : kwargs.get_ref<const Json::object_t&>()) {
    if (!codec_.template_heeds(name)) {
      unused_keys_.add(quote(name));
    } else if (name != kEnableThinking && shared_kwargs_.value(name, Json()) == value) {
      shared[name] = value;
    }
  }
  shared_kwargs_ = std::move(shared);
}

RowEncoder::Inputs RowEncoder::input_of(const RowFields& fields) const {
  if (!columns_.empty() || fields.shape() != RowShape::kCompletion || is_blank(fields.value("input")))
    return Inputs::kUnknown;
  const bool is_repeated = contains(fields.text("prompt"), trim_blanks(fields.text("input")));
  return is_repeated ? Inputs::kInPrompts : Inputs::kApart;
}

// One row's prompt may contain a short input by chance, so the first row with an input decides for all.
bool RowEncoder::drop_repeated_input(RowFields& fields) {
  const Inputs own = input_of(fields);
  if (own == Inputs::kUnknown) return false;
  if (inputs_ == Inputs::kUnknown) inputs_ = own;
  if (inputs_ == Inputs::kApart) return false;
  ColumnMap keys = fields.keys();
  if (own == Inputs::kApart) {
    const std::string with = columns_flag(keys), key = keys["input"];
    keys.erase("input");
    fail(
        "earlier prompts contain their {}, and this one does not; give {} to add it to each, or {} to leave "
        "it out",
        quote(key), with, columns_flag(keys));
  }
  unused_keys_.add(quote(keys["input"]));
  fields.drop("input");
  return true;
}

void RowEncoder::finish(std::string_view data, int64_t rows) const {
  if (!renamings_.empty()) inform("{}: read as with {}", data, renamings_.text());
  marks_.finish(data, rows, columns_);
}

}  // namespace temper
