#include "text/files/tokenizer_files.h"

#include <algorithm>

#include "base/json.h"
#include "base/log.h"
#include "text/files/text_config.h"
#include "text/tokenizer/style.h"

namespace temper {
namespace {

// An ordered object would take quadratic time to fill with a vocabulary.
using Object = SortedJson;

Object replace_step(const char* from, const char* to) {
  return {{"type", "Replace"}, {"pattern", {{"String", from}}}, {"content", to}};
}

Object byte_level_step(bool use_regex) {
  return {
      {"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", false}, {"use_regex", use_regex}};
}

Object sequence_of(const char* key, const std::vector<Object>& steps) {
  return steps.empty() ? Object() : Object{{"type", "Sequence"}, {key, steps}};
}

// The counterpart of parts_in_style().
Object steps_in_style(const TokenizerStyle& style) {
  std::vector<Object> normalizers, splitters, decoders;
  if (style.composes) normalizers.push_back({{"type", "NFC"}});
  if (const WordRule* rule = style.words) {
    if (rule->single_digits) splitters.push_back({{"type", "Digits"}, {"individual_digits", true}});
    if (!rule->pattern.empty()) {
      splitters.push_back({{"type", "Split"},
                           {"pattern", {{"Regex", rule->pattern}}},
                           {"behavior", "Isolated"},
                           {"invert", false}});
    }
    splitters.push_back(byte_level_step(rule->pattern.empty()));
    decoders.push_back(byte_level_step(true));
  } else {
    if (style.space == PrependScheme::kAlways)
      normalizers.push_back({{"type", "Prepend"}, {"prepend", kSpaceMark}});
    if (style.space == PrependScheme::kFirst) {
      splitters.push_back({{"type", "Metaspace"},
                           {"replacement", kSpaceMark},
                           {"prepend_scheme", "first"},
                           {"split", false}});
    } else {
      normalizers.push_back(replace_step(" ", kSpaceMark));
    }
    decoders = {replace_step(kSpaceMark, " "), {{"type", "ByteFallback"}}, {{"type", "Fuse"}}};
    if (style.space != PrependScheme::kNever)
      decoders.push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
  }
  return {{"normalizer", sequence_of("normalizers", normalizers)},
          {"pre_tokenizer", sequence_of("pretokenizers", splitters)},
          {"decoder", sequence_of("decoders", decoders)}};
}

Object model_object(const Tokenizer& tokenizer) {
  Object merges = Object::array();
  for (const Bpe::ListedMerge& merge : ordered_merges(tokenizer))
    merges.push_back(Object::array({*tokenizer.spelling(merge.left), *tokenizer.spelling(merge.right)}));
  const BpeOptions& options = tokenizer.model().options();
  return {{"type", "BPE"},
          {"unk_token", options.unknown_token ? Object(*options.unknown_token) : Object()},
          {"fuse_unk", options.fuse_unknown},
          {"byte_fallback", options.byte_fallback},
          {"ignore_merges", options.ignore_merges},
          {"vocab", tokenizer.model().vocabulary()},
          {"merges", std::move(merges)}};
}

Object post_processor_object(const Tokenizer& tokenizer) {
  Object single = Object::array();
  Object special_tokens = Object::object();
  for (const int32_t id : tokenizer.prefix()) {
    const std::string token(*tokenizer.spelling(id));
    single.push_back({{"SpecialToken", {{"id", token}, {"type_id", 0}}}});
    special_tokens[token] = {{"id", token}, {"ids", Object::array({id})}, {"tokens", Object::array({token})}};
  }
  Object pair = single;
  pair.push_back({{"Sequence", {{"id", "A"}, {"type_id", 0}}}});
  std::swap(single, pair);
  pair.insert(pair.begin(), single.begin(), single.end());
  pair.push_back({{"Sequence", {{"id", "B"}, {"type_id", 1}}}});
  return {
      {"type", "TemplateProcessing"}, {"single", single}, {"pair", pair}, {"special_tokens", special_tokens}};
}

Object tokenizer_object(const Tokenizer& tokenizer) {
  Object root = steps_in_style(style_of(tokenizer));
  root["version"] = "1.0";
  root["model"] = model_object(tokenizer);
  root["post_processor"] = post_processor_object(tokenizer);
  root["added_tokens"] = Object::array();
  for (const auto& [id, token] : tokenizer.added_tokens()) {
    root["added_tokens"].push_back({{"id", id},
                                    {"content", token.content},
                                    {"special", tokenizer.is_special(id)},
                                    {"normalized", token.normalized && !token.verbatim},
                                    {"single_word", token.single_word},
                                    {"lstrip", token.lstrip},
                                    {"rstrip", token.rstrip}});
  }
  return root;
}

}  // namespace

void write_tokenizer_files(const TextCodec& codec, const Path& folder) {
  const TextConfig& config = codec.config();
  write_file(folder / kTokenizerFile, tokenizer_object(codec.tokenizer()).dump() + "\n");

  // With any other class, Transformers 5 would put that class's steps in place of the file's.
  Object settings{{"tokenizer_class", "PreTrainedTokenizerFast"}, {"clean_up_tokenization_spaces", false}};
  settings.update(Object(config.named_tokens));
  write_file(folder / kTokenizerSettingsFile, settings.dump(2) + "\n");
  Object generation{{"eos_token_id", config.stops}};
  if (config.bos) generation["bos_token_id"] = *config.bos;
  write_file(folder / kGenerationFile, generation.dump(2) + "\n");
  replace_chat_templates(folder, config.chat_template, config.tool_template);
  for (const std::string& text : texts_tokenised_otherwise(codec.tokenizer(), read_tokenizer(folder)))
    warn(
        "the tokenizer.json that was written tokenises some texts otherwise than the model's own, such as "
        "{:?}",
        text);
}

void copy_tokenizer_files(const Path& from, const Path& to) {
  for (const char* name : kTokenizerFiles) {
    if (!fs::is_regular_file(from / name) || (name == std::string_view(kTekkenFile) && !uses_tekken(from)))
      continue;
    make_folders((to / name).parent_path());
    write_file(to / name, read_file(from / name, kGiB));
  }
}

bool is_tokenizer_entry(const std::string& name) {
  return std::ranges::any_of(kTokenizerFiles, [&](const Path& file) { return *file.begin() == name; });
}

void replace_chat_templates(const Path& folder, const std::optional<TemplateSource>& chat,
                            const std::optional<TemplateSource>& tools) {
  TextConfig present;
  read_chat_templates(folder, present);
  const auto text = [](const std::optional<TemplateSource>& source) { return source ? source->text : ""; };
  if (text(present.chat_template) == text(chat) && text(present.tool_template) == text(tools)) return;
  for (const auto& [name, source] : {std::pair(kTemplateFile, &chat), std::pair(kToolTemplateFile, &tools)}) {
    fs::remove(folder / name);
    if (!*source) continue;
    make_folders((folder / name).parent_path());
    write_file(folder / name, text(*source));
  }
  if (!fs::exists(folder / kTokenizerSettingsFile)) return;
  Json settings = read_json_object(folder / kTokenizerSettingsFile);
  if (settings.erase("chat_template") == 0) return;
  if (chat && !tools) settings["chat_template"] = chat->text;  // for readers that know no other place
  write_file(folder / kTokenizerSettingsFile, to_text(settings, 2) + "\n");
}

}  // namespace temper
