#include "text/chat/conversation.h"

#include <algorithm>

#include "base/error.h"
#include "base/quote.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "text/chat/thinking.h"

namespace temper {
namespace {

// A fixed list, because templates skip roles they do not know, and some build special tokens out of them.
constexpr std::array<std::string_view, 6> kRoles = {"system",    "developer", "user",
                                                    "assistant", "tool",      "ipython"};

const std::string& string_at(const Json& object, const char* key) {
  if (!object.is_object()) fail("expected an object with \"{}\", found {}", key, object.type_name());
  if (!object.contains(key)) fail("\"{}\" is missing", key);
  if (!object[key].is_string()) fail("\"{}\": expected a string, found {}", key, object[key].type_name());
  return object[key].get_ref<const std::string&>();
}

std::string content_of(const Json& message) {
  if (!message["content"].is_array()) return string_at(message, "content");
  std::string text;
  for (const Json& part : message["content"]) {
    const std::string& type = string_at(part, "type");
    if (type != "text") fail("content of the type {} is not supported, only \"text\"", quote(type));
    for (const auto& [key, value] : part.get_ref<const Json::object_t&>()) {
      if (key != "type" && key != "text" && !value.is_null())
        fail("the key {} of a content part is not supported", quote(key));
    }
    text += string_at(part, "text");
  }
  return text;
}

// OpenAI's format holds the arguments as JSON text, which a template's `tojson` would quote a second time.
Json parse_tool_calls(Json calls) {
  if (!calls.is_array()) fail("\"tool_calls\": expected a list, found {}", calls.type_name());
  for (Json& call : calls) {
    Json& function = call.contains("function") ? call["function"] : call;
    const std::string name = quote(string_at(function, "name"));
    Json& arguments = function["arguments"];
    if (arguments.is_null() || arguments == Json("")) arguments = Json::object();
    if (arguments.is_string())
      arguments = parse_json(arguments.get<std::string>(), "the arguments of " + name);
    if (!arguments.is_object())
      fail("the arguments of {}: expected an object, found {}", name, arguments.type_name());
  }
  return calls;
}

bool parse_weight(const Json& weight, bool from_assistant) {
  const bool zero = weight == 0 || weight == false;
  if (!zero && weight != 1 && weight != true)
    fail("\"weight\": expected 0 or 1, found {}", quote(to_text(weight)));
  if (!zero && !from_assistant) fail("\"weight\" is 1, but only the assistant's messages can be trained");
  return !zero;
}

void add_message(const Json& source, Conversation& conversation) {
  const std::string& role = string_at(source, "role");
  if (std::ranges::find(kRoles, role) == kRoles.end())
    fail("expected the role system, developer, user, assistant, tool or ipython, found {}", quote(role));
  bool trained = role == "assistant";
  Json message = Json::object();
  for (const auto& [key, value] : source.get_ref<const Json::object_t&>()) {
    if (value.empty()) continue;  // null, [] or {}: tables fill these in for keys that other rows have
    if (key == "content") {
      message[key] = content_of(source);
    } else if (key == "tool_calls") {
      message[key] = parse_tool_calls(value);
    } else if (key == "weight") {
      trained = parse_weight(value, trained);
    } else if (key == "role" || key == "name" || key == "tool_call_id" ||
               std::ranges::find(kReasoningKeys, key) != kReasoningKeys.end()) {
      message[key] = string_at(source, key.c_str());
    } else {
      fail("the key {} is not supported", quote(key));
    }
  }
  if (!message.contains("content")) {
    if (!message.contains("tool_calls")) fail("\"content\" is missing");
    message["content"] = "";
  }
  conversation.messages.push_back(std::move(message));
  conversation.trained.push_back(trained);
}

}  // namespace

Conversation Conversation::first(size_t count) const {
  const auto end = static_cast<int64_t>(count);
  return {Json::array_t(messages.begin(), messages.begin() + end),
          tools,
          {trained.begin(), trained.begin() + end},
          inserted};
}

std::string Conversation::name_of(size_t index) const {
  return index < inserted ? "the default system message" : fmt::format("message {}", index + 1 - inserted);
}

bool Conversation::trains_reasoning() const {
  for (size_t i = 0; i < messages.size(); ++i) {
    const auto& content = messages[i]["content"].get_ref<const std::string&>();
    if (trained[i] && (reasoning_key_of(messages[i]) || split_think_block(content).reasoning)) return true;
  }
  return false;
}

const char* reasoning_key_of(const Json& message) {
  const auto* key = std::ranges::find_if(
      kReasoningKeys, [&](const char* name) { return !utf8::trim(message.value(name, "")).empty(); });
  return key == kReasoningKeys.end() ? nullptr : *key;
}

bool spells_role(std::string_view text) {
  constexpr size_t kLongestRole = 9;
  return text.size() <= kLongestRole && std::ranges::count(kRoles, ascii_lower(text)) > 0;
}

void add_default_system(Conversation& conversation, const std::string& text) {
  const Json& role = conversation.messages.front()["role"];
  if (role == "system" || role == "developer") return;
  conversation.messages.insert(conversation.messages.begin(), Json{{"role", "system"}, {"content", text}});
  conversation.trained.insert(conversation.trained.begin(), false);
  ++conversation.inserted;
}

Conversation parse_conversation(const Json& messages, const Json& tools) {
  if (!messages.is_array()) fail("\"messages\": expected a list, found {}", messages.type_name());
  if (messages.empty() || messages.size() > kMaxMessages)
    fail("expected 1 to {} messages, found {}", kMaxMessages, messages.size());
  if (!tools.is_null() && !tools.is_array()) fail("\"tools\": expected a list, found {}", tools.type_name());
  for (const Json& tool : tools) {
    if (!tool.is_object()) fail("\"tools\": expected a list of objects, found {} in it", tool.type_name());
  }
  Conversation conversation;
  if (!tools.empty()) conversation.tools = tools;
  for (size_t i = 0; i < messages.size(); ++i)
    naming(fmt::format("message {}", i + 1), [&] { add_message(messages[i], conversation); });
  return conversation;
}

}  // namespace temper
