#include "text/files/text_config.h"

#include <algorithm>

#include "base/json.h"
#include "base/json_fields.h"
#include "base/log.h"
#include "base/quote.h"
#include "base/utf8.h"
#include "text/files/file_names.h"
#include "text/files/mistral_template.h"
#include "text/tokenizer/readers.h"

namespace temper {
namespace {

using Node = SortedJson;

constexpr const char* kLlama3Begin = "<|begin_of_text|>";

// A folder of Meta's layout does not give its chat format, which is fixed in Meta's code.
constexpr const char* kLlama2Chat = R"(
{%- set has_system = messages[0].role == 'system' -%}
{%- set turns = messages[1:] if has_system else messages -%}
{%- for turn in turns -%}
  {%- if turn.role != ['user', 'assistant'][loop.index0 % 2] -%}
    {{- raise_exception('after an optional system message, user and assistant must take turns') -}}
  {%- elif turn.role == 'assistant' -%}
    {{- ' ' + turn.content | trim + ' </s>' -}}
  {%- elif loop.first and has_system -%}
    {{- '<s>[INST] ' + ('<<SYS>>\n' + messages[0].content + '\n<</SYS>>\n\n' + turn.content) | trim + ' [/INST]' -}}
  {%- else -%}
    {{- '<s>[INST] ' + turn.content | trim + ' [/INST]' -}}
  {%- endif -%}
{%- endfor -%})";

constexpr const char* kLlama3Chat = R"(
{{- '<|begin_of_text|>' -}}
{%- for turn in messages -%}
  {%- if turn.role not in ['system', 'user', 'assistant'] -%}
    {{- raise_exception('the roles are system, user and assistant; for others, add a chat_template.jinja') -}}
  {%- endif -%}
  {{- '<|start_header_id|>' + turn.role + '<|end_header_id|>\n\n' + turn.content | trim + '<|eot_id|>' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '<|start_header_id|>assistant<|end_header_id|>\n\n' -}}
{%- endif -%})";

// An absent file reads as an empty object.
struct ConfigFile {
  explicit ConfigFile(Path file)
      : path(std::move(file)), root(is_present(path) ? read_json_object<Node>(path) : Node::object()) {}

  bool has(const char* key) const { return root.contains(key) && !root[key].is_null(); }

  // Calls `use` on the key's value unless it is absent or null, and says where any Error arose.
  template <class Use>
  void read(const char* key, const Use& use) const {
    if (has(key)) naming(fmt::format("{}: \"{}\"", path, key), [&] { use(root[key]); });
  }

  Path path;
  Node root;
};

void add_listed_tokens(const Node& tokens_by_id, Tokenizer& tokenizer) {
  if (!tokens_by_id.is_object()) fail("expected an object, found {}", tokens_by_id.type_name());
  std::map<std::pair<size_t, std::string>, AddedToken> in_order;  // shorter numbers are smaller
  for (const auto& [id, entry] : tokens_by_id.get_ref<const Node::object_t&>())
    in_order[{id.size(), id}] = parse_added_token(entry);
  for (const auto& [key, token] : in_order) {
    const std::optional<int32_t> known = tokenizer.find_added(token.content);
    const int32_t id = known ? *known : tokenizer.add_token(token);
    if (std::to_string(id) != key.second)
      fail("{} has the id {} here, but {} by the tokenizer", quote(token.content), quote(key.second), id);
    if (token.special) tokenizer.mark_special(id);
  }
}

// `entry` is a string or an object with flags. Returns the token's content.
std::string add_special_token(const Node& entry, Tokenizer& tokenizer) {
  AddedToken token =
      entry.is_string() ? AddedToken{.content = entry.get<std::string>()} : parse_added_token(entry);
  if (token.content.empty()) return "";
  const std::optional<int32_t> known = tokenizer.find_added(token.content);
  tokenizer.mark_special(known ? *known : tokenizer.add_token(token));
  return token.content;
}

void read_special_tokens(const ConfigFile& settings, const ConfigFile& map, Tokenizer& tokenizer,
                         TextConfig& config) {
  // special_tokens_map.json is the older file, and wins only beside an older tokenizer_config.json.
  const auto file_for = [&](const char* key) -> const ConfigFile& {
    return map.has(key) && !(settings.has("added_tokens_decoder") && settings.root.contains(key)) ? map
                                                                                                  : settings;
  };
  for (const char* key :
       {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"})
    file_for(key).read(
        key, [&](const Node& entry) { config.named_tokens[key] = add_special_token(entry, tokenizer); });
  for (const char* key : {"additional_special_tokens", "extra_special_tokens"}) {
    file_for(key).read(key, [&](const Node& entries) {
      for (const Node& entry : entries) add_special_token(entry, tokenizer);
    });
  }
  const auto id_of = [&](const char* key) {
    return config.named_tokens.contains(key) ? tokenizer.find_added(config.named_tokens[key]) : std::nullopt;
  };
  config.bos = id_of("bos_token");
  config.eos = id_of("eos_token");
}

// One id or a list of them. Some configs write -1 for none.
std::vector<int32_t> ids_in(const ConfigFile& file, const char* key) {
  std::vector<int32_t> ids;
  file.read(key, [&](const Node& value) {
    for (const Node& id : value.is_array() ? value : Node::array({value})) {
      if (!id.is_number_integer() || id.get<int64_t>() > kMaxTokenId)
        fail("expected a token id or a list of them, found {}", quote(id.dump()));
      if (id.get<int64_t>() >= 0) ids.push_back(id.get<int32_t>());
    }
  });
  return ids;
}

void read_model_ids(const ConfigFile& file, TextConfig& config) {
  for (const int32_t id : ids_in(file, "bos_token_id")) config.bos = config.bos.value_or(id);
  for (const int32_t id : ids_in(file, "eos_token_id")) {
    config.eos = config.eos.value_or(id);
    config.stops.insert(id);
  }
}

void read_listed_templates(const ConfigFile& file, TextConfig& config) {
  const std::string name = fmt::format("{} (chat_template)", file.path);
  const auto take = [&](const Node& key, const Node& text) {
    if (!text.is_string()) fail("expected a string, or a list of objects with \"name\" and \"template\"");
    if (key == "default") config.chat_template = {text.get<std::string>(), name};
    if (key == "tool_use") config.tool_template = {text.get<std::string>(), name};
  };
  file.read("chat_template", [&](const Node& value) {
    if (value.is_object()) {
      for (const auto& [key, text] : value.get_ref<const Node::object_t&>()) take(key, text);
    } else if (value.is_array()) {
      for (const Node& entry : value) {
        const bool is_whole = entry.contains("name") && entry.contains("template");
        take(is_whole ? entry["name"] : Node(), is_whole ? entry["template"] : Node());
      }
    } else {
      take("default", value);
    }
    if (!config.chat_template && !config.tool_template) fail("expected a template named \"default\"");
  });
}

// As in Transformers, files of their own replace the templates in the settings. chat_template.json is where
// processors kept theirs.
void read_templates(const Path& folder, const ConfigFile& settings, TextConfig& config) {
  if (const Path file = folder / kTemplateFile; is_present(file))
    config.chat_template = read_template_file(file);
  if (const Path file = folder / kToolTemplateFile; is_present(file))
    config.tool_template = read_template_file(file);
  if (config.chat_template) return;
  const std::optional<TemplateSource> tool_file = config.tool_template;
  read_listed_templates(settings, config);
  if (!config.chat_template) read_listed_templates(ConfigFile(folder / kProcessorTemplateFile), config);
  if (tool_file) config.tool_template = tool_file;
}

bool has_meta_layout(const Path& folder) {
  return is_present(folder / "params.json") && !is_present(folder / "config.json");
}

std::optional<TemplateSource> built_in_template(const Path& folder, const Tokenizer& tokenizer) {
  if (uses_tekken(folder)) return mistral_chat_template(read_tekken_version(folder / kTekkenFile));
  if (!has_meta_layout(folder)) return std::nullopt;
  if (tokenizer.find_added(kLlama3Begin)) return TemplateSource{kLlama3Chat, "Llama 3's chat format"};
  return TemplateSource{kLlama2Chat, "Llama 2's chat format"};
}

// Fills in the BOS, EOS and stop tokens of a tokenizer.model where no other file names them.
void add_default_tokens(const Tokenizer& tokenizer, TextConfig& config) {
  const bool llama3 = tokenizer.find_added(kLlama3Begin).has_value();
  const auto fill = [&](const char* key, std::optional<int32_t>& id, const char* token) {
    if (!id) id = tokenizer.find_added(token);
    if (const auto spelling = tokenizer.spelling(id.value_or(-1)))
      config.named_tokens.emplace(key, *spelling);
  };
  fill("bos_token", config.bos, llama3 ? kLlama3Begin : "<s>");
  fill("eos_token", config.eos, llama3 ? "<|end_of_text|>" : "</s>");
  if (!llama3) return;
  for (const char* token : {"<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"})
    config.stops.insert(tokenizer.find_added(token).value());
}

// A vocab.json does not say what is done to a text, so the class must.
bool has_clip_layout(const Path& folder) {
  if (!is_present(folder / "vocab.json")) return false;
  const Node name = ConfigFile(folder / kTokenizerSettingsFile).root.value("tokenizer_class", Node());
  return name == "CLIPTokenizer" || name == "CLIPTokenizerFast";
}

TokenizerModelOptions tokenizer_model_options(const ConfigFile& settings) {
  const SortedJsonFields fields(settings.root, settings.path.string());
  TokenizerModelOptions options{.add_bos = fields.flag("add_bos_token", true)};
  if (!fields.flag("legacy", true)) options.space = PrependScheme::kFirst;
  if (!fields.flag("add_prefix_space", true)) options.space = PrependScheme::kNever;
  return options;
}

// added_tokens.json gives each token's id. A tokenizer.json holds the same tokens itself.
void add_older_tokens(const ConfigFile& file, Tokenizer& tokenizer) {
  Node by_id = Node::object();
  for (const auto& [content, id] : file.root.get_ref<const Node::object_t&>())
    by_id[id.dump()] = {{"content", content}, {"normalized", false}};
  naming(file.path.string(), [&] { add_listed_tokens(by_id, tokenizer); });
}

}  // namespace

TemplateSource read_template_file(const Path& file) {
  return {std::string(utf8::without_byte_order_mark(read_file(file, 16 * kMiB))), file.string()};
}

bool has_tokenizer(const Path& folder) {
  return is_present(folder / kTokenizerFile) || has_clip_layout(folder) ||
         is_present(folder / kTokenizerModelFile) || is_present(folder / kTekkenFile);
}

bool uses_tekken(const Path& folder) {
  return is_present(folder / kTekkenFile) && !is_present(folder / kTokenizerFile) &&
         !is_present(folder / kTokenizerModelFile);
}

Tokenizer read_tokenizer(const Path& folder) {
  if (is_present(folder / kTokenizerFile)) return read_tokenizer_json(folder / kTokenizerFile);
  if (has_clip_layout(folder)) return read_clip_tokenizer(folder);
  if (uses_tekken(folder)) return read_tekken(folder / kTekkenFile);
  const bool meta = has_meta_layout(folder);
  Path file = folder / kTokenizerModelFile;
  // Meta's downloads of Llama 1 and 2 have one tokenizer beside the folders of all sizes.
  if (const Path shared = folder / ".." / kTokenizerModelFile;
      meta && !is_present(file) && is_present(shared)) {
    file = shared;
    inform("{}: using the tokenizer.model in the folder above", folder);
  }
  if (!is_present(file))
    fail("{}: no tokenizer: expected tokenizer.json or tokenizer.model, or else tekken.json", folder);
  Tokenizer tokenizer =
      read_tokenizer_model(file, tokenizer_model_options(ConfigFile(folder / kTokenizerSettingsFile)));
  if (!meta) return tokenizer;
  ConfigFile(folder / "params.json").read("vocab_size", [&](const Node& size) {
    if (size != -1 && size != tokenizer.size())
      fail("it is {}, but {} has {} tokens", quote(size.dump()), file, tokenizer.size());
  });
  return tokenizer;
}

TextConfig read_text_config(const Path& folder, Tokenizer& tokenizer) {
  const ConfigFile settings(folder / kTokenizerSettingsFile);
  TextConfig config;
  settings.read("added_tokens_decoder", [&](const Node& tokens) { add_listed_tokens(tokens, tokenizer); });
  const bool from_model_file = !is_present(folder / kTokenizerFile);
  if (from_model_file) add_older_tokens(ConfigFile(folder / kAddedTokensFile), tokenizer);
  read_special_tokens(settings, ConfigFile(folder / kSpecialTokensFile), tokenizer, config);
  read_model_ids(ConfigFile(folder / kGenerationFile), config);
  ConfigFile model(folder / "config.json");
  read_model_ids(model, config);
  // Qwen3.5 and other models with vision state them only for their language model.
  if (model.has("text_config")) {
    model.root = Node(model.root["text_config"]);
    read_model_ids(model, config);
  }
  if (from_model_file) add_default_tokens(tokenizer, config);
  if (config.eos) config.stops.insert(*config.eos);
  read_templates(folder, settings, config);
  if (from_model_file && !config.chat_template) {
    config.chat_template = built_in_template(folder, tokenizer);
    if (config.chat_template) {
      inform("{}: no chat template, so chats take {}, which a base model has not learnt", folder,
             config.chat_template->name);
    }
  }
  // Transformers 4 obeyed this key and 5 does not, so a model may have been trained either way.
  if (const bool adds_bos = !tokenizer.prefix().empty();
      settings.has("add_bos_token") && settings.root["add_bos_token"] != adds_bos) {
    warn("{}: add_bos_token disagrees with tokenizer.json, which is followed: plain text gets {} BOS",
         settings.path, adds_bos ? "a" : "no");
  }
  return config;
}

void check_no_new_tokens(const Path& folder, const Tokenizer& tokenizer) {
  const auto require = [&](const std::string& token) {
    if (tokenizer.find(token)) return;
    fail("{}: it adds the token {}, but has no tokenizer.json; save its tokenizer there with Transformers",
         folder, quote(token));
  };
  const ConfigFile older(folder / kAddedTokensFile);
  for (const auto& [token, id] : older.root.get_ref<const Node::object_t&>()) require(token);
  std::vector<std::string> listed;
  ConfigFile(folder / kTokenizerSettingsFile).read("added_tokens_decoder", [&](const Node& tokens) {
    for (const Node& entry : tokens) listed.push_back(parse_added_token(entry).content);
  });
  std::ranges::for_each(listed, require);
}

void read_chat_templates(const Path& folder, TextConfig& config) {
  TextConfig own;
  read_templates(folder, ConfigFile(folder / kTokenizerSettingsFile), own);
  if (!own.chat_template) return;
  config.chat_template = own.chat_template;
  config.tool_template = own.tool_template;
}

}  // namespace temper
