#include "text/tokenizer/readers.h"

#include <map>
#include <utility>

#include "base/json.h"
#include "base/json_fields.h"
#include "base/log.h"
#include "base/quote.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "text/tokenizer/sentencepiece.h"

namespace temper {
namespace {

using Node = SortedJson;
using Fields = SortedJsonFields;
using Kind = DecodeStep::Kind;

constexpr int64_t kMaxFileBytes = 128 * kMiB;
constexpr size_t kMaxSteps = 64;  // in one Sequence, nested ones included

const Node& required_list(const Fields& fields, const char* key) {
  fields.at(key);
  return fields.list(key);
}

std::string character_of(const Fields& fields, const char* key) {
  std::string text = fields.text(key);
  if (utf8::count_characters(text) != 1) fields.reject(key, "one character");
  return text;
}

int32_t number_of(const Node& value, std::string_view what) {
  if (!value.is_number_unsigned() || value.get<uint64_t>() > kMaxTokenId) {
    fail("{}: expected a whole number from 0 to {}, found {}", quote(what), kMaxTokenId,
         value.is_number() ? value.dump() : value.type_name());
  }
  return value.get<int32_t>();
}

template <class T>
T choice_of(const Fields& object, const char* key, const std::map<std::string, T>& choices) {
  const auto found = choices.find(object.text(key));
  if (found == choices.end()) fail("the {} {} is not supported", key, quote(object.text(key)));
  return found->second;
}

Pattern pattern_of(const Fields& step) {
  const Fields pattern = step.section("pattern");
  return pattern.find("Regex") != nullptr ? Pattern::regex(pattern.text("Regex"))
                                          : Pattern::literal(pattern.text("String"));
}

// The steps of a part, with each Sequence replaced by those listed under `list_key`.
std::vector<Fields> steps_of(const std::optional<Fields>& part, const char* list_key) {
  if (!part) return {};
  if (part->text("type") != "Sequence") return {*part};
  std::vector<Fields> steps;
  for (const Node& child : required_list(*part, list_key)) {
    for (const Fields& step : steps_of(Fields(child, ""), list_key)) steps.push_back(step);
    if (steps.size() > kMaxSteps) fail("more than {} {} are not supported", kMaxSteps, list_key);
  }
  return steps;
}

Normalizer parse_normalizer(const Fields& step) {
  const std::string type = step.text("type");
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD")
    return unicode_normalizer({.compatibility = type[2] == 'K', .compose = type.back() == 'C'});
  if (type == "Prepend") return prepend_normalizer(step.text("prepend"));
  if (type == "Replace") return replace_normalizer(pattern_of(step), step.text("content"));
  if (type == "Strip")
    return strip_normalizer({.left = step.flag("strip_left", true), .right = step.flag("strip_right", true)});
  if (type == "Lowercase") return lowercase_normalizer();
  if (type == "Precompiled") return precompiled_normalizer(from_base64(step.text("precompiled_charsmap")));
  fail("the normalizer {} is not supported", quote(type));
}

MetaspaceOptions parse_metaspace(const Fields& step) {
  MetaspaceOptions options{.replacement = character_of(step, "replacement"),
                           .split = step.flag("split", true)};
  const bool add_prefix_space = step.flag("add_prefix_space", true);  // older files have only this
  if (step.find("prepend_scheme") == nullptr) {
    options.scheme = add_prefix_space ? PrependScheme::kAlways : PrependScheme::kNever;
    return options;
  }
  options.scheme = choice_of<PrependScheme>(step, "prepend_scheme",
                                            {{"always", PrependScheme::kAlways},
                                             {"first", PrependScheme::kFirst},
                                             {"never", PrependScheme::kNever}});
  if (!add_prefix_space && options.scheme != PrependScheme::kNever)
    fail("Metaspace's add_prefix_space is false, which contradicts its prepend_scheme");
  return options;
}

PreTokenizer parse_pre_tokenizer(const Fields& step) {
  const std::string type = step.text("type");
  if (type == "ByteLevel") {
    return byte_level_pre_tokenizer(
        {.add_prefix_space = step.flag("add_prefix_space", true), .use_regex = step.flag("use_regex", true)});
  }
  if (type == "Split") {
    const auto behavior =
        choice_of<SplitBehavior>(step, "behavior",
                                 {{"Removed", SplitBehavior::kRemoved},
                                  {"Isolated", SplitBehavior::kIsolated},
                                  {"MergedWithPrevious", SplitBehavior::kMergedWithPrevious},
                                  {"MergedWithNext", SplitBehavior::kMergedWithNext},
                                  {"Contiguous", SplitBehavior::kContiguous}});
    return split_pre_tokenizer(pattern_of(step),
                               {.behavior = behavior, .invert = step.flag("invert", false)});
  }
  if (type == "Digits")
    return split_pre_tokenizer(Pattern::regex(step.flag("individual_digits", false) ? "\\p{N}" : "\\p{N}+"),
                               {});
  if (type == "Metaspace") return metaspace_pre_tokenizer(parse_metaspace(step));
  if (type == "WhitespaceSplit")
    return split_pre_tokenizer(Pattern::regex("\\s+"), {.behavior = SplitBehavior::kRemoved});
  fail("the pre-tokenizer {} is not supported", quote(type));
}

// An object of tokens and their ids, as tokenizer.json and vocab.json both write it.
Bpe::Vocabulary parse_vocabulary(const Node& object) {
  const auto& entries = object.get_ref<const Node::object_t&>();
  if (entries.empty()) fail("the vocabulary is empty");
  Bpe::Vocabulary vocabulary(entries.size());
  for (const auto& [token, id] : entries) vocabulary.emplace(token, number_of(id, token));
  return vocabulary;
}

// "left right", or the header of a merges.txt.
void add_merge_line(const std::string& line, Bpe& model) {
  if (line.starts_with("#version")) return;
  const size_t space = line.find(' ');
  if (space == std::string::npos || space != line.rfind(' '))
    fail("expected a merge of two tokens, found {}", quote(line));
  model.add_merge(line.substr(0, space), line.substr(space + 1));
}

// "left right" or ["left", "right"].
void add_merge(const Node& merge, Bpe& model) {
  if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string())
    return model.add_merge(merge[0].get_ref<const std::string&>(), merge[1].get_ref<const std::string&>());
  if (!merge.is_string()) fail("expected a merge of two tokens, found {}", quote(merge.dump()));
  add_merge_line(merge.get_ref<const std::string&>(), model);
}

Bpe parse_bpe(const Fields& model) {
  model.require("continuing_subword_prefix", "");
  model.require("dropout", 0);

  BpeOptions options{.unknown_token = model.optional_text("unk_token"),
                     .fuse_unknown = model.flag("fuse_unk", false),
                     .byte_fallback = model.flag("byte_fallback", false),
                     .ignore_merges = model.flag("ignore_merges", false),
                     .word_suffix = model.text("end_of_word_suffix", "")};
  if (options.byte_fallback && !options.word_suffix.empty())
    fail("BPE's end_of_word_suffix is not supported together with byte_fallback");
  if (!model.at("vocab").is_object()) model.reject("vocab", "an object");
  Bpe bpe(parse_vocabulary(model.at("vocab")), std::move(options));
  for (const Node& merge : required_list(model, "merges")) add_merge(merge, bpe);
  return bpe;
}

void parse_unigram(const Fields& model, TokenizerParts& parts) {
  if (model.flag("byte_fallback", false)) fail("Unigram's byte_fallback is not supported");
  std::vector<Unigram::Piece> pieces;
  Bpe::Vocabulary vocabulary;
  for (const Node& entry : required_list(model, "vocab")) {
    if (!entry.is_array() || entry.size() != 2 || !entry[0].is_string() || !entry[1].is_number())
      fail("expected a piece and its score, found {}", quote(entry.dump()));
    add_to_vocabulary(vocabulary, entry[0].get<std::string>(), static_cast<int32_t>(pieces.size()));
    pieces.push_back({entry[0].get<std::string>(), entry[1].get<double>()});
  }
  parts.unigram.emplace(pieces, std::optional<int32_t>(model.whole("unk_id", 0, kMaxTokenId)));
  parts.model = Bpe(std::move(vocabulary), {});
}

void parse_model(const Fields& model, TokenizerParts& parts) {
  // The oldest files name no type.
  const std::string type = model.text("type", model.at("vocab").is_array() ? "Unigram" : "BPE");
  if (type == "Unigram") return parse_unigram(model, parts);
  if (type != "BPE") fail("the tokenizer model {} is not supported, only BPE and Unigram", quote(type));
  parts.model = parse_bpe(model);
}

// From [token, id].
int32_t id_in_pair(const Fields& step, const char* key) {
  const Node& pair = required_list(step, key);
  if (pair.size() != 2) step.reject(key, "a token and its id");
  return number_of(pair[1], key);
}

void add_post_processor(const Fields& step, TokenizerParts& parts) {
  const std::string type = step.text("type");
  if (type == "ByteLevel") return;  // it changes offsets, never ids
  if (type == "RobertaProcessing") {
    parts.prefix.insert(parts.prefix.begin(), id_in_pair(step, "cls"));
    parts.suffix.push_back(id_in_pair(step, "sep"));
    return;
  }
  if (type != "TemplateProcessing") fail("the post-processor {} is not supported", quote(type));
  std::vector<int32_t> prefix;
  int texts = 0;
  for (const Node& item : required_list(step, "single")) {
    if (item.contains("Sequence")) {
      ++texts;
      continue;
    }
    const std::string name = Fields(item, "").section("SpecialToken").text("id");
    const std::optional<Fields> token = step.section("special_tokens").object(name.c_str());
    if (!token) fail("TemplateProcessing does not define its token {}", quote(name));
    for (const Node& id : required_list(*token, "ids"))
      (texts == 0 ? prefix : parts.suffix).push_back(number_of(id, name));
    if (prefix.size() + parts.suffix.size() > kMaxSteps)
      fail("TemplateProcessing that adds more than {} tokens is not supported", kMaxSteps);
  }
  if (texts != 1) fail("expected TemplateProcessing to hold the text once, found it {} times", texts);
  parts.prefix.insert(parts.prefix.begin(), prefix.begin(), prefix.end());
}

DecodeStep parse_decode_step(const Fields& step) {
  const std::string type = step.text("type");
  if (type == "ByteLevel") return {.kind = Kind::kByteLevel};
  if (type == "ByteFallback") return {.kind = Kind::kByteFallback};
  if (type == "Fuse") return {.kind = Kind::kFuse};
  if (type == "Replace")
    return {.kind = Kind::kReplace, .pattern = pattern_of(step), .content = step.text("content")};
  if (type == "Strip") {
    return {.kind = Kind::kStrip,
            .content = character_of(step, "content"),
            .start = static_cast<size_t>(number_of(step.at("start"), "start")),
            .stop = static_cast<size_t>(number_of(step.at("stop"), "stop"))};
  }
  if (type == "Metaspace") {
    const MetaspaceOptions options = parse_metaspace(step);
    return {.kind = Kind::kMetaspace,
            .pattern = Pattern::literal(options.replacement),
            .content = " ",
            .start = options.scheme == PrependScheme::kNever ? 0U : 1U};
  }
  fail("the decoder {} is not supported", quote(type));
}

// Whether a step gives the same text from a long token's pieces as from the whole, so that it can be
// streamed.
bool works_on_pieces(const DecodeStep& step, const Fields& source) {
  if (step.kind != Kind::kReplace) return step.kind == Kind::kStrip || step.kind == Kind::kFuse;
  const Fields pattern = source.section("pattern");
  return pattern.find("Regex") == nullptr && utf8::count_characters(pattern.text("String")) == 1;
}

std::vector<DecodeStep> parse_decoder(const std::optional<Fields>& decoder) {
  if (!decoder) return {{.kind = Kind::kJoinWithSpaces}};
  std::vector<DecodeStep> steps;
  bool fused = false;
  size_t growth = 1;
  for (const Fields& source : steps_of(decoder, "decoders")) {
    const DecodeStep& step = steps.emplace_back(parse_decode_step(source));
    if (fused && !works_on_pieces(step, source))
      fail("this {} decoder is not supported after Fuse or ByteLevel", source.text("type"));
    fused = fused || step.fuses();
    growth *= std::max<size_t>(step.content.size(), 1);
    if (growth > 1024) fail("decoders that could make a token over 1024 times as long are not supported");
  }
  return steps;
}

void add_tokens(const Fields& root, const Path& file, Tokenizer& tokenizer) {
  bool warned = false;
  for (const Node& entry : root.list("added_tokens")) {
    const AddedToken token = parse_added_token(entry);
    const int32_t stated = number_of(Fields(entry, "").at("id"), token.content);
    const int32_t id = tokenizer.add_token(token);
    if (id != stated && !std::exchange(warned, true)) {
      warn("{}: added tokens are numbered as the tokenizers library does, so {} has the id {}, not {}", file,
           quote(token.content), id, stated);
    }
  }
}

Tokenizer parse_tokenizer(const Fields& root, const Path& file) {
  TokenizerParts parts;
  parse_model(root.section("model"), parts);
  for (const Fields& step : steps_of(root.object("normalizer"), "normalizers"))
    parts.normalizers.push_back(parse_normalizer(step));
  for (const Fields& step : steps_of(root.object("pre_tokenizer"), "pretokenizers"))
    parts.pre_tokenizers.push_back(parse_pre_tokenizer(step));
  for (const Fields& step : steps_of(root.object("post_processor"), "processors"))
    add_post_processor(step, parts);
  parts.decoder = parse_decoder(root.object("decoder"));

  Tokenizer tokenizer(std::move(parts));
  add_tokens(root, file, tokenizer);
  for (const auto* ids : {&tokenizer.prefix(), &tokenizer.suffix()}) {
    for (const int32_t id : *ids) {
      if (!tokenizer.spelling(id)) fail("the post-processor adds the id {}, which is no token", id);
    }
  }
  return tokenizer;
}

// ---- CLIP's older files: the same vocabulary and merges, with steps that are implied

constexpr int64_t kMaxClipFileBytes = 16 * kMiB;
constexpr const char* kClipStart = "<|startoftext|>";
constexpr const char* kClipEnd = "<|endoftext|>";
constexpr std::string_view kClipWords =
    R"(<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+)";

void read_merges(const Path& file, Bpe& model) {
  const std::string whole = read_file(file, kMaxClipFileBytes);
  int64_t number = 0;
  for (std::string_view line : split(utf8::without_byte_order_mark(whole), '\n')) {
    if (line.ends_with('\r')) line.remove_suffix(1);
    naming(fmt::format("{}:{}", file, ++number), [&] {
      if (!utf8::is_valid(line)) fail("expected UTF-8 text");
      if (!line.empty()) add_merge_line(std::string(line), model);
    });
  }
}

}  // namespace

AddedToken parse_added_token(const SortedJson& object) {
  const Fields entry(object, "");
  const bool special = entry.flag("special", false);
  return {.content = entry.text("content"),
          .special = special,
          .normalized = entry.flag("normalized", !special),
          .single_word = entry.flag("single_word", false),
          .lstrip = entry.flag("lstrip", false),
          .rstrip = entry.flag("rstrip", false)};
}

Tokenizer read_tokenizer_json(const Path& file) {
  const Node root = read_json_object<Node>(file, kMaxFileBytes);
  return naming(file.string(), [&] { return parse_tokenizer(Fields(root, ""), file); });
}

Tokenizer read_clip_tokenizer(const Path& folder) {
  const Path file = folder / "vocab.json";
  const auto vocabulary = read_json_object<SortedJson>(file, kMaxClipFileBytes);
  TokenizerParts parts{
      .normalizers = {unicode_normalizer({.compose = true}),
                      replace_normalizer(Pattern::regex(R"(\s+)"), " "), lowercase_normalizer()},
      .pre_tokenizers = {split_pre_tokenizer(Pattern::regex(kClipWords),
                                             {.behavior = SplitBehavior::kRemoved, .invert = true}),
                         byte_level_pre_tokenizer({})},
      .model = Bpe(naming(file.string(), [&] { return parse_vocabulary(vocabulary); }),
                   {.unknown_token = kClipEnd, .word_suffix = "</w>"}),
      .decoder = {{.kind = DecodeStep::Kind::kByteLevel}}};
  const auto id_of = [&](const char* token) {
    const std::optional<int32_t> id = parts.model.find(token);
    if (!id) fail("{}: lacks CLIP's token {}", file, quote(token));
    return *id;
  };
  parts.prefix = {id_of(kClipStart)};
  parts.suffix = {id_of(kClipEnd)};
  read_merges(folder / "merges.txt", parts.model);
  return naming(file.string(), [&] { return Tokenizer(std::move(parts)); });
}

}  // namespace temper
