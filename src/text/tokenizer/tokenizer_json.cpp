#include "text/tokenizer/tokenizer_json.h"

#include <map>
#include <utility>

#include "base/json.h"
#include "base/log.h"
#include "base/quote.h"
#include "base/utf8.h"
#include "text/tokenizer/base64.h"
#include "text/tokenizer/precompiled.h"
#include "text/tokenizer/sentencepiece.h"

namespace temper {
namespace {

using Node = SortedJson;
using Type = Node::value_t;
using Kind = DecodeStep::Kind;

constexpr int64_t kMaxFileBytes = 128 * kMiB;
constexpr size_t kMaxSteps = 64;  // in one Sequence, nested ones included

// Null if the key is absent.
const Node& member(const Node& object, const char* key) {
  static const Node absent;
  if (!object.is_object()) fail("expected an object with \"{}\", found {}", key, object.type_name());
  const auto found = object.find(key);
  return found == object.end() ? absent : *found;
}

const Node& member(const Node& object, const char* key, Type type) {
  const Node& value = member(object, key);
  if (value.type() != type)
    fail("\"{}\": expected {}, found {}", key, Node(type).type_name(),
         value.is_null() ? "nothing" : value.type_name());
  return value;
}

const std::string& text_of(const Node& object, const char* key) {
  return member(object, key, Type::string).get_ref<const std::string&>();
}

bool flag_of(const Node& object, const char* key, bool otherwise) {
  return member(object, key).is_null() ? otherwise : member(object, key, Type::boolean).get<bool>();
}

const std::string& character_of(const Node& object, const char* key) {
  const std::string& text = text_of(object, key);
  if (text.empty() || utf8::previous(text, text.size()) != 0)
    fail("\"{}\": expected one character, found {}", key, quote(text));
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
T choice_of(const Node& object, const char* key, const std::map<std::string, T>& choices) {
  const auto found = choices.find(text_of(object, key));
  if (found == choices.end()) fail("the {} {} is not supported", key, quote(text_of(object, key)));
  return found->second;
}

Pattern pattern_of(const Node& step) {
  const Node& pattern = member(step, "pattern", Type::object);
  return pattern.contains("Regex") ? Pattern::regex(text_of(pattern, "Regex"))
                                   : Pattern::literal(text_of(pattern, "String"));
}

// The steps of a part, with each Sequence replaced by those listed under `list_key`.
std::vector<const Node*> steps_of(const Node& part, const char* list_key) {
  if (part.is_null()) return {};
  if (text_of(part, "type") != "Sequence") return {&part};
  std::vector<const Node*> steps;
  for (const Node& child : member(part, list_key, Type::array)) {
    for (const Node* step : steps_of(child, list_key)) steps.push_back(step);
    if (steps.size() > kMaxSteps) fail("more than {} {} are not supported", kMaxSteps, list_key);
  }
  return steps;
}

Normalizer parse_normalizer(const Node& step) {
  const std::string& type = text_of(step, "type");
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD")
    return unicode_normalizer({.compatibility = type[2] == 'K', .compose = type.back() == 'C'});
  if (type == "Prepend") return prepend_normalizer(text_of(step, "prepend"));
  if (type == "Replace") return replace_normalizer(pattern_of(step), text_of(step, "content"));
  if (type == "Strip")
    return strip_normalizer(
        {.left = flag_of(step, "strip_left", true), .right = flag_of(step, "strip_right", true)});
  if (type == "Lowercase") return lowercase_normalizer();
  if (type == "Precompiled")
    return precompiled_normalizer(from_base64(text_of(step, "precompiled_charsmap")));
  fail("the normalizer {} is not supported", quote(type));
}

MetaspaceOptions parse_metaspace(const Node& step) {
  MetaspaceOptions options{.replacement = character_of(step, "replacement"),
                           .split = flag_of(step, "split", true)};
  const bool add_prefix_space = flag_of(step, "add_prefix_space", true);  // older files have only this
  if (member(step, "prepend_scheme").is_null()) {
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

PreTokenizer parse_pre_tokenizer(const Node& step) {
  const std::string& type = text_of(step, "type");
  if (type == "ByteLevel") {
    return byte_level_pre_tokenizer({.add_prefix_space = flag_of(step, "add_prefix_space", true),
                                     .use_regex = flag_of(step, "use_regex", true)});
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
                               {.behavior = behavior, .invert = flag_of(step, "invert", false)});
  }
  if (type == "Digits")
    return split_pre_tokenizer(
        Pattern::regex(flag_of(step, "individual_digits", false) ? "\\p{N}" : "\\p{N}+"), {});
  if (type == "Metaspace") return metaspace_pre_tokenizer(parse_metaspace(step));
  if (type == "WhitespaceSplit")
    return split_pre_tokenizer(Pattern::regex("\\s+"), {.behavior = SplitBehavior::kRemoved});
  fail("the pre-tokenizer {} is not supported", quote(type));
}

// "left right" or ["left", "right"].
void add_merge(const Node& merge, Bpe& model) {
  if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string())
    return model.add_merge(merge[0].get_ref<const std::string&>(), merge[1].get_ref<const std::string&>());
  if (!merge.is_string()) fail("expected a merge of two tokens, found {}", quote(merge.dump()));
  add_merge_line(merge.get_ref<const std::string&>(), model);
}

Bpe parse_bpe(const Node& model) {
  if (const char* key = "continuing_subword_prefix";
      !member(model, key).is_null() && !text_of(model, key).empty())
    fail("BPE's {} is not supported", key);
  if (const Node& dropout = member(model, "dropout"); !dropout.is_null() && dropout != 0)
    fail("BPE's dropout is not supported");

  BpeOptions options{.fuse_unknown = flag_of(model, "fuse_unk", false),
                     .byte_fallback = flag_of(model, "byte_fallback", false),
                     .ignore_merges = flag_of(model, "ignore_merges", false)};
  if (!member(model, "unk_token").is_null()) options.unknown_token = text_of(model, "unk_token");
  if (!member(model, "end_of_word_suffix").is_null())
    options.word_suffix = text_of(model, "end_of_word_suffix");
  if (options.byte_fallback && !options.word_suffix.empty())
    fail("BPE's end_of_word_suffix is not supported together with byte_fallback");
  Bpe bpe(parse_vocabulary(member(model, "vocab", Type::object)), std::move(options));
  for (const Node& merge : member(model, "merges", Type::array)) add_merge(merge, bpe);
  return bpe;
}

void parse_unigram(const Node& model, TokenizerParts& parts) {
  if (flag_of(model, "byte_fallback", false)) fail("Unigram's byte_fallback is not supported");
  std::vector<Unigram::Piece> pieces;
  Bpe::Vocabulary vocabulary;
  for (const Node& entry : member(model, "vocab", Type::array)) {
    if (!entry.is_array() || entry.size() != 2 || !entry[0].is_string() || !entry[1].is_number())
      fail("expected a piece and its score, found {}", quote(entry.dump()));
    add_to_vocabulary(vocabulary, entry[0].get<std::string>(), static_cast<int32_t>(pieces.size()));
    pieces.push_back({entry[0].get<std::string>(), entry[1].get<double>()});
  }
  const Node& unknown = member(model, "unk_id");
  parts.unigram.emplace(pieces,
                        unknown.is_null() ? std::nullopt : std::optional(number_of(unknown, "unk_id")));
  parts.model = Bpe(std::move(vocabulary), {});
}

void parse_model(const Node& model, TokenizerParts& parts) {
  // The oldest files name no type.
  std::string type = member(model, "vocab").is_array() ? "Unigram" : "BPE";
  if (!member(model, "type").is_null()) type = text_of(model, "type");
  if (type == "Unigram") return parse_unigram(model, parts);
  if (type != "BPE") fail("the tokenizer model {} is not supported, only BPE and Unigram", quote(type));
  parts.model = parse_bpe(model);
}

// From [token, id].
int32_t id_in_pair(const Node& step, const char* key) {
  const Node& pair = member(step, key, Type::array);
  if (pair.size() != 2) fail("\"{}\": expected a token and its id, found {}", key, quote(pair.dump()));
  return number_of(pair[1], key);
}

void add_post_processor(const Node& step, TokenizerParts& parts) {
  const std::string& type = text_of(step, "type");
  if (type == "ByteLevel") return;  // it changes offsets, never ids
  if (type == "RobertaProcessing") {
    parts.prefix.insert(parts.prefix.begin(), id_in_pair(step, "cls"));
    parts.suffix.push_back(id_in_pair(step, "sep"));
    return;
  }
  if (type != "TemplateProcessing") fail("the post-processor {} is not supported", quote(type));
  std::vector<int32_t> prefix;
  int texts = 0;
  for (const Node& item : member(step, "single", Type::array)) {
    if (item.contains("Sequence")) {
      ++texts;
      continue;
    }
    const std::string& name = text_of(member(item, "SpecialToken"), "id");
    const Node& token = member(member(step, "special_tokens"), name.c_str());
    if (token.is_null()) fail("TemplateProcessing does not define its token {}", quote(name));
    for (const Node& id : member(token, "ids", Type::array))
      (texts == 0 ? prefix : parts.suffix).push_back(number_of(id, name));
    if (prefix.size() + parts.suffix.size() > kMaxSteps)
      fail("TemplateProcessing that adds more than {} tokens is not supported", kMaxSteps);
  }
  if (texts != 1) fail("expected TemplateProcessing to hold the text once, found it {} times", texts);
  parts.prefix.insert(parts.prefix.begin(), prefix.begin(), prefix.end());
}

DecodeStep parse_decode_step(const Node& step) {
  const std::string& type = text_of(step, "type");
  if (type == "ByteLevel") return {.kind = Kind::kByteLevel};
  if (type == "ByteFallback") return {.kind = Kind::kByteFallback};
  if (type == "Fuse") return {.kind = Kind::kFuse};
  if (type == "Replace")
    return {.kind = Kind::kReplace, .pattern = pattern_of(step), .content = text_of(step, "content")};
  if (type == "Strip") {
    return {.kind = Kind::kStrip,
            .content = character_of(step, "content"),
            .start = static_cast<size_t>(number_of(member(step, "start"), "start")),
            .stop = static_cast<size_t>(number_of(member(step, "stop"), "stop"))};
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
bool works_on_pieces(const DecodeStep& step, const Node& source) {
  if (step.kind != Kind::kReplace) return step.kind == Kind::kStrip || step.kind == Kind::kFuse;
  const Node& pattern = member(source, "pattern");
  if (pattern.contains("Regex")) return false;
  const std::string& text = text_of(pattern, "String");
  return utf8::previous(text, text.size()) == 0;
}

std::vector<DecodeStep> parse_decoder(const Node& decoder) {
  if (decoder.is_null()) return {{.kind = Kind::kJoinWithSpaces}};
  std::vector<DecodeStep> steps;
  bool fused = false;
  size_t growth = 1;
  for (const Node* source : steps_of(decoder, "decoders")) {
    const DecodeStep& step = steps.emplace_back(parse_decode_step(*source));
    if (fused && !works_on_pieces(step, *source))
      fail("this {} decoder is not supported after Fuse or ByteLevel", text_of(*source, "type"));
    fused = fused || step.fuses();
    growth *= std::max<size_t>(step.content.size(), 1);
    if (growth > 1024) fail("decoders that could make a token over 1024 times as long are not supported");
  }
  return steps;
}

void add_tokens(const Node& root, const Path& file, Tokenizer& tokenizer) {
  if (member(root, "added_tokens").is_null()) return;
  bool warned = false;
  for (const Node& entry : member(root, "added_tokens", Type::array)) {
    const AddedToken token = parse_added_token(entry);
    const int32_t stated = number_of(member(entry, "id"), token.content);
    const int32_t id = tokenizer.add_token(token);
    if (id != stated && !std::exchange(warned, true)) {
      warn("{}: added tokens are numbered as the tokenizers library does, so {} has the id {}, not {}",
           file.string(), quote(token.content), id, stated);
    }
  }
}

Tokenizer parse_tokenizer(const Node& root, const Path& file) {
  TokenizerParts parts;
  parse_model(member(root, "model", Type::object), parts);
  for (const Node* step : steps_of(member(root, "normalizer"), "normalizers"))
    parts.normalizers.push_back(parse_normalizer(*step));
  for (const Node* step : steps_of(member(root, "pre_tokenizer"), "pretokenizers"))
    parts.pre_tokenizers.push_back(parse_pre_tokenizer(*step));
  for (const Node* step : steps_of(member(root, "post_processor"), "processors"))
    add_post_processor(*step, parts);
  parts.decoder = parse_decoder(member(root, "decoder"));

  Tokenizer tokenizer(std::move(parts));
  add_tokens(root, file, tokenizer);
  for (const auto* ids : {&tokenizer.prefix(), &tokenizer.suffix()}) {
    for (const int32_t id : *ids) {
      if (!tokenizer.spelling(id)) fail("the post-processor adds the id {}, which is no token", id);
    }
  }
  return tokenizer;
}

}  // namespace

AddedToken parse_added_token(const SortedJson& entry) {
  const bool special = flag_of(entry, "special", false);
  return {.content = text_of(entry, "content"),
          .special = special,
          .normalized = flag_of(entry, "normalized", !special),
          .single_word = flag_of(entry, "single_word", false),
          .lstrip = flag_of(entry, "lstrip", false),
          .rstrip = flag_of(entry, "rstrip", false)};
}

Bpe::Vocabulary parse_vocabulary(const SortedJson& object) {
  const auto& entries = object.get_ref<const Node::object_t&>();
  if (entries.empty()) fail("the vocabulary is empty");
  Bpe::Vocabulary vocabulary(entries.size());
  for (const auto& [token, id] : entries) vocabulary.emplace(token, number_of(id, token));
  return vocabulary;
}

void add_merge_line(const std::string& line, Bpe& model) {
  if (line.starts_with("#version")) return;
  const size_t space = line.find(' ');
  if (space == std::string::npos || space != line.rfind(' '))
    fail("expected a merge of two tokens, found {}", quote(line));
  model.add_merge(line.substr(0, space), line.substr(space + 1));
}

Tokenizer read_tokenizer_json(const Path& file) {
  const Node root = read_json_object<Node>(file, kMaxFileBytes);
  try {
    return parse_tokenizer(root, file);
  } catch (const Error& error) {
    fail("{}: {}", file.string(), error.what());
  }
}

}  // namespace temper
