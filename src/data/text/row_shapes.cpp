#include "data/text/row_shapes.h"

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/quote.h"
#include "base/strings.h"
#include "data/text/row_fields.h"
#include "text/chat/conversation.h"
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

Json make_message(std::string_view role, Json content) {
  return {{"role", role}, {"content", std::move(content)}};
}

std::string role_of(const std::string& speaker) {
  static constexpr std::pair<const char*, const char*> kSpeakers[] = {
      {"human", "user"},      {"prompter", "user"},  {"gpt", "assistant"},     {"chatgpt", "assistant"},
      {"model", "assistant"}, {"bot", "assistant"},  {"chatbot", "assistant"}, {"ai", "assistant"},
      {"bing", "assistant"},  {"bard", "assistant"}, {"observation", "tool"},  {"function_response", "tool"}};
  for (const auto& [name, role] : kSpeakers) {
    if (speaker == name) return role;
  }
  return speaker;
}

// {"from": ..., "value": ...} as a message. Other keys stay, to be checked as any message's are.
Json from_sharegpt(Json turn) {
  if (!turn.contains("from") || !turn["from"].is_string() || turn.contains("role")) return turn;
  const std::string speaker = ascii_lower(turn["from"].get<std::string>());
  Json message =
      make_message(speaker == "function_call" ? "assistant" : role_of(speaker), turn.value("value", Json()));
  if (speaker == "function_call" && message["content"].is_string()) {
    Json calls = parse_json(message["content"].get<std::string>(), "the function_call");
    message["content"] = "";
    for (Json& call : calls.is_array() ? calls : calls = Json::array({calls}))
      message["tool_calls"].push_back({{"type", "function"}, {"function", std::move(call)}});
  }
  turn.erase("from");
  turn.erase("value");
  message.update(turn);
  return message;
}

// Lower-cases the keys and the role, and makes text of a content that is a number, a truth value or an
// object.
Json in_plain_spelling(Json message) {
  if (!message.is_object()) return message;
  Json plain = Json::object();
  for (auto& [key, value] : message.get_ref<Json::object_t&>()) {
    const std::string name = ascii_lower(key);
    if (name == "role" && value.is_string())
      value = role_of(plain_name(ascii_lower(value.get<std::string>())));
    if ((name == "content" || name == "value") &&
        (value.is_number() || value.is_boolean() ||
         (value.is_object() && !value.empty() && !value.contains("type"))))
      value = to_text(value);
    plain[name != key && message.contains(name) ? key : name] = std::move(value);
  }
  return plain;
}

std::string with_input(const std::string& prompt, const std::string& input) {
  return prompt + (prompt.empty() || input.empty() ? "" : "\n\n") + input;
}

class ShapeEncoder {
 public:
  ShapeEncoder(const RowFields& fields, const TextCodec& codec)
      : fields_(fields), codec_(codec), kwargs_(fields.template_kwargs()) {}

  std::vector<Example> encode() {
    if (fields_.shape() == RowShape::kText) return encode_text();
    if (fields_.shape() == RowShape::kShareGpt) return encode_sharegpt();
    if (fields_.shape() == RowShape::kCompletion) return encode_completion();
    if (fields_.shape() == RowShape::kAlpaca) return encode_alpaca();
    return encode_chat(fields_.list("messages"), fields_.list("tools"));
  }

  // The text of the system message that starts the encoded row.
  const std::optional<std::string>& system() const { return system_; }
  bool starts_as_developer() const { return starts_as_developer_; }
  const Json& kwargs() const { return kwargs_; }

 private:
  bool has(std::string_view field) const { return !is_blank(fields_.value(field)); }
  bool needs_template() const {
    return codec_.has_chat_template() || has("system") || has("reasoning") || !kwargs_.empty();
  }

  Json answer(std::string_view field) const {
    Json message = make_message("assistant", fields_.text(field));
    if (has("reasoning")) message["reasoning_content"] = fields_.text("reasoning");
    return message;
  }

  // Adds the row's "system".
  std::vector<Example> encode_chat(Json messages, const Json& tools) {
    for (Json& message : messages) message = from_sharegpt(in_plain_spelling(std::move(message)));
    if (const std::string system = fields_.optional_text("system"); !system.empty() && !messages.empty()) {
      if (!messages[0].contains("role") || messages[0]["role"] != "system") {
        messages.insert(messages.begin(), make_message("system", system));
      } else if (messages[0]["content"] != system) {
        fail("the row has both \"system\" and a system message");
      }
    }
    std::vector<Example> examples = codec_.encode_conversation(messages, tools, kwargs_);
    const Json first = parse_conversation(Json::array({messages[0]}), nullptr).messages[0];
    starts_as_developer_ = first["role"] == "developer";
    if (first["role"] == "system" || starts_as_developer_) system_ = first["content"];
    return examples;
  }

  std::vector<Example> encode_text() const {
    const Json& text = fields_.value("text");
    if (!text.is_string()) fail("\"text\": expected a string, found {}", text.type_name());
    return {codec_.encode_document(text.get_ref<const std::string&>())};
  }

  std::vector<Example> encode_sharegpt() {
    Json tools = fields_.list("tools");
    // These files list bare functions, and templates expect OpenAI's wrapping.
    for (Json& tool : tools) {
      if (tool.contains("name") && !tool.contains("type"))
        tool = {{"type", "function"}, {"function", Json(tool)}};
    }
    return encode_chat(fields_.list("conversations"), tools);
  }

  std::vector<Example> encode_completion() {
    Json messages = messages_in(fields_.value("prompt"), "prompt");
    const bool is_chat = !messages.is_null();
    if (is_chat && has("input")) fail("\"input\" cannot be added to a prompt that is a list of messages");
    if (!is_chat) {
      if (fields_.value("prompt").is_array())
        fail("\"prompt\": expected a string or messages, found another list");
      const std::string prompt = with_input(fields_.text("prompt"), fields_.optional_text("input"));
      if (!needs_template() && !has("tools"))
        return {codec_.encode_completion(prompt, fields_.text("completion"))};
      messages = Json::array({make_message("user", prompt)});
    }
    for (Json& message : messages) {
      if (message.is_object()) message["weight"] = 0;
    }
    const Json& completion = fields_.value("completion");
    Json answers = messages_in(completion, "completion");
    // pandas writes an answer that is one message without a list around it.
    if (is_chat && completion.is_string() && fields_.text("completion").starts_with('{')) {
      const Json one = messages_in("[" + fields_.text("completion") + "]", "completion");
      if (one.size() == 1 && one[0].value("role", Json()) == "assistant") answers = one;
    }
    // The text of a whole chat is an answer to a request for one.
    if (!is_chat && completion.is_string() && !answers.is_null() && answers[0]["role"] != "assistant")
      answers = nullptr;
    if (!answers.is_null() && has("reasoning"))
      fail("\"reasoning\" cannot be added to an answer that is a list of messages");
    if (answers.is_null() && !(is_chat && completion == Json::array()))
      answers = Json::array({answer("completion")});
    for (Json& message : answers) messages.push_back(std::move(message));
    return encode_chat(std::move(messages), fields_.list("tools"));
  }

  std::vector<Example> encode_alpaca() {
    const std::string instruction = fields_.text("instruction");
    const std::string input = fields_.optional_text("input");
    const Json history = fields_.list("history");
    if (!needs_template() && history.empty()) {
      return {codec_.encode_completion(fmt::format("### Instruction:\n{}\n\n{}### Response:\n", instruction,
                                                   input.empty() ? "" : "### Input:\n" + input + "\n\n"),
                                       fields_.text("output"))};
    }
    Json messages = Json::array();
    for (const Json& pair : history) {
      if (!pair.is_array() || pair.size() != 2)
        fail("\"history\": expected pairs of a question and its answer");
      messages.push_back(make_message("user", pair[0]));
      messages.push_back(make_message("assistant", pair[1]));
    }
    messages.push_back(make_message("user", with_input(instruction, input)));
    messages.push_back(answer("output"));
    return encode_chat(std::move(messages), fields_.list("tools"));
  }

  const RowFields& fields_;
  const TextCodec& codec_;
  Json kwargs_;
  std::optional<std::string> system_;
  bool starts_as_developer_ = false;
};

}  // namespace

RowEncoder::RowEncoder(const TextCodec& codec, std::string_view columns)
    : codec_(codec), columns_(parse_columns(columns).fields), marks_(parse_columns(columns).good) {
  check_columns(columns_);
}

std::vector<Example> RowEncoder::encode(const Json& row) {
  RowFields fields(row, columns_);
  std::vector<const RowMember*> spare = fields.spare();
  if (marks_.is_bad(row, spare, fields)) return {};
  fields.check_nothing_lost();
  for (const RowMember* member : spare) {
    if (columns_.empty() && is_one_of(plain_name(member->first), kRefusedKeys)) {
      fail("the key {} would change what is trained, and is not supported; {} leaves it out",
           quote(member->first), columns_flag(fields.keys()));
    }
  }
  // A spreadsheet's row of totals or units has neither a prompt nor an answer, and so no targets.
  if (fields.is_empty_pair()) return {Example()};
  drop_repeated_input(fields);
  ShapeEncoder encoder(fields, codec_);
  std::vector<Example> examples = encoder.encode();

  for (const RowMember* member : spare) unused_keys_.add(quote(member->first));
  if (fields.was_renamed()) renamings_.add(columns_flag(fields.keys()));
  if (shapes_.empty()) shared_system_ = encoder.system();
  if (shared_system_ != encoder.system()) shared_system_.reset();
  all_start_as_developer_ = all_start_as_developer_ && encoder.starts_as_developer();
  if (fields.shape() != RowShape::kText && codec_.has_chat_template()) note_kwargs(encoder.kwargs());
  const bool lacks_template = fields.shape() != RowShape::kText && !codec_.has_chat_template();
  shapes_.add(fmt::format("{}{}", name_of(fields.shape()), lacks_template ? " with no chat template" : ""));
  return examples;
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

// One row's prompt may contain a short input by chance, so the first row with an input decides for all.
void RowEncoder::drop_repeated_input(RowFields& fields) {
  if (!columns_.empty() || fields.shape() != RowShape::kCompletion || is_blank(fields.value("input"))) return;
  const bool is_repeated = contains(fields.text("prompt"), trim_blanks(fields.text("input")));
  if (!prompts_have_input_) prompts_have_input_ = is_repeated;
  if (!*prompts_have_input_) return;
  ColumnMap keys = fields.keys();
  if (!is_repeated) {
    const std::string with = columns_flag(keys), key = keys["input"];
    keys.erase("input");
    fail(
        "earlier prompts contain their {}, and this one does not; give {} to add it to each, or {} to leave "
        "it out",
        quote(key), with, columns_flag(keys));
  }
  unused_keys_.add(quote(keys["input"]));
  fields.drop("input");
}

void RowEncoder::finish(std::string_view data, int64_t rows) const {
  if (!renamings_.empty()) inform("{}: read as with {}", data, renamings_.text());
  marks_.finish(data, rows, columns_);
}

}  // namespace temper
