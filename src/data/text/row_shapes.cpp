#include "data/text/row_shapes.h"

#include "base/error.h"
#include "base/json.h"
#include "base/strings.h"
#include "text/chat/conversation.h"

namespace temper {
namespace {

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

EncodedRow encode_shape(const RowFields& fields, const TextCodec& codec) {
  ShapeEncoder encoder(fields, codec);
  std::vector<Example> examples = encoder.encode();
  for (Example& example : examples) example.ids.shrink_to_fit();
  return {std::move(examples), encoder.system(), encoder.starts_as_developer(), encoder.kwargs()};
}

}  // namespace temper
