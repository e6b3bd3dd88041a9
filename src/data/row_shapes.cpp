#include "data/row_shapes.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/json.h"
#include "data/text_input.h"
#include "text/conversation.h"
#include "text/tokenizer/quote.h"

namespace temper {
namespace {

using Columns = std::map<std::string, std::string, std::less<>>;

// Other trainers act on these keys, so a row that has one and does not use it would not be trained as its
// author meant.
constexpr std::array<std::string_view, 21> kRefusedKeys = {
    "weight",     "sample_weight",   "loss_weight",          "labels", "loss_mask", "input_ids",
    "completion", "completion_mask", "assistant_masks",      "chosen", "rejected",  "system",
    "functions",  "documents",       "chat_template_kwargs", "image",  "images",    "audio",
    "video",      "videos",          "enable_thinking"};

bool is_blank(const Json& value) {
  return value.is_string() ? value.get_ref<const std::string&>().empty() : value.empty();
}

std::string keys_of(const Json& row) {
  Excerpt keys(10);
  for (const auto& [key, value] : row.get_ref<const Json::object_t&>())
    keys.add(quote(key) + (value.is_null() ? " (null)" : ""));
  return keys.empty() ? "no keys" : keys.text();
}

// A row's values by field, with a note of which were asked for.
class Fields {
 public:
  Fields(const Json& row, const Columns& columns) : row_(row), columns_(columns) {}

  // Null if absent.
  const Json& find(std::string_view field) const {
    static const Json absent;
    const auto& items = row_.get_ref<const Json::object_t&>();
    const auto column = columns_.find(field);
    const std::string_view name = column == columns_.end() ? field : column->second;
    if (column == columns_.end() && std::any_of(columns_.begin(), columns_.end(),
                                                [&](const auto& other) { return other.second == field; }))
      return absent;
    for (const auto& [key, value] : items) {
      if (key == name) return value;
    }
    for (const auto& [key, value] : items) {
      if (column != columns_.end() && ascii_lower(key) == ascii_lower(name)) return value;
    }
    return absent;
  }

  const Json& take(std::string_view field) { return *taken_.emplace_back(&find(field)); }
  bool was_taken(const Json& value) const { return std::count(taken_.begin(), taken_.end(), &value) > 0; }

  // A whole number stands for its digits, as it would in CSV.
  std::string text(std::string_view field) {
    const Json& value = take(field);
    if (value.is_number_integer()) return value.dump();
    if (value.is_null())
      fail("\"{0}\" is missing among {1}; --columns {0}=KEY takes it from another key", field, keys_of(row_));
    if (!value.is_string()) fail("\"{}\": expected a string, found {}", field, value.type_name());
    return value.get<std::string>();
  }

  std::string optional_text(std::string_view field) { return is_blank(find(field)) ? "" : text(field); }

  // Null if absent. Tables hold a list as its JSON text.
  Json list(std::string_view field) {
    Json value = take(field);
    if (value.is_string()) {
      const std::string text = value.get<std::string>();
      if (text.empty()) return nullptr;
      if (trim_blanks(text).starts_with('[')) value = parse_json(text, quote(field));
    }
    if (!value.is_null() && !value.is_array())
      fail("\"{}\": expected a list, found {}", field, value.type_name());
    return value;
  }

  std::optional<std::string> system;  // the text of the system message that starts the row

 private:
  const Json& row_;
  const Columns& columns_;
  std::vector<const Json*> taken_;
};

Json make_message(std::string_view role, Json content) {
  return {{"role", role}, {"content", std::move(content)}};
}

// {"from": ..., "value": ...} as a message. Other keys stay, to be checked as any message's are.
Json from_sharegpt(Json turn) {
  static constexpr std::pair<const char*, const char*> kSpeakers[] = {{"human", "user"},
                                                                      {"gpt", "assistant"},
                                                                      {"chatgpt", "assistant"},
                                                                      {"model", "assistant"},
                                                                      {"observation", "tool"},
                                                                      {"function_call", "assistant"},
                                                                      {"function_response", "tool"}};
  if (!turn.contains("from") || !turn["from"].is_string() || turn.contains("role")) return turn;
  const std::string speaker = ascii_lower(turn["from"].get<std::string>());
  Json message = make_message(speaker, turn.value("value", Json()));
  for (const auto& [name, role] : kSpeakers) {
    if (speaker == name) message["role"] = role;
  }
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

// Adds the row's "system" and "tools".
std::vector<Example> encode_chat(Json messages, Fields& fields, const TextCodec& codec, const Json& tools) {
  for (Json& message : messages) message = from_sharegpt(std::move(message));
  if (const std::string system = fields.optional_text("system"); !system.empty() && !messages.empty()) {
    if (messages[0].contains("role") && messages[0]["role"] == "system")
      fail("the row has both \"system\" and a system message");
    messages.insert(messages.begin(), make_message("system", system));
  }
  std::vector<Example> examples = codec.encode_conversation(messages, tools);
  const Json first = parse_conversation(Json::array({messages[0]}), nullptr).messages[0];
  if (first["role"] == "system" || first["role"] == "developer") fields.system = first["content"];
  return examples;
}

std::vector<Example> encode_text_row(Fields& fields, const TextCodec& codec) {
  const Json& text = fields.take("text");
  if (!text.is_string()) fail("\"text\": expected a string, found {}", text.type_name());
  return {codec.encode_document(text.get_ref<const std::string&>())};
}

std::vector<Example> encode_messages_row(Fields& fields, const TextCodec& codec) {
  return encode_chat(fields.list("messages"), fields, codec, fields.list("tools"));
}

std::vector<Example> encode_sharegpt_row(Fields& fields, const TextCodec& codec) {
  Json tools = fields.list("tools");
  // These files list bare functions, and templates expect OpenAI's wrapping.
  for (Json& tool : tools) {
    if (tool.contains("name") && !tool.contains("type"))
      tool = {{"type", "function"}, {"function", Json(tool)}};
  }
  return encode_chat(fields.list("conversations"), fields, codec, tools);
}

// Whether the value is a list of messages, or the JSON text of one.
bool holds_messages(const Json& value) {
  if (!value.is_string()) return value.is_array();
  const auto& text = value.get_ref<const std::string&>();
  if (!text.starts_with('[') || text.find("\"role\"") == std::string::npos) return false;
  const Json list = Json::parse(text, nullptr, false);
  return list.is_array() && !list.empty() && list[0].contains("role");
}

std::vector<Example> encode_completion_row(Fields& fields, const TextCodec& codec) {
  const bool is_chat = holds_messages(fields.find("prompt"));
  if (!is_chat && !codec.has_chat_template() && is_blank(fields.find("system")) &&
      is_blank(fields.find("tools"))) {
    const std::string prompt = fields.text("prompt");
    return {codec.encode_completion(prompt, fields.text("completion"))};
  }
  Json messages =
      is_chat ? fields.list("prompt") : Json::array({make_message("user", fields.text("prompt"))});
  for (Json& message : messages) {
    if (message.is_object()) message["weight"] = 0;
  }
  if (const Json& completion = fields.find("completion");
      is_chat ? holds_messages(completion) : completion.is_array()) {
    for (Json& message : fields.list("completion")) messages.push_back(std::move(message));
  } else {
    messages.push_back(make_message("assistant", fields.text("completion")));
  }
  return encode_chat(std::move(messages), fields, codec, fields.list("tools"));
}

std::vector<Example> encode_alpaca_row(Fields& fields, const TextCodec& codec) {
  const std::string instruction = fields.text("instruction");
  const std::string input = fields.optional_text("input");
  const std::string output = fields.text("output");
  const Json history = fields.list("history");
  if (!codec.has_chat_template() && history.empty() && is_blank(fields.find("system"))) {
    return {codec.encode_completion(fmt::format("### Instruction:\n{}\n\n{}### Response:\n", instruction,
                                                input.empty() ? "" : "### Input:\n" + input + "\n\n"),
                                    output)};
  }
  Json messages = Json::array();
  for (const Json& pair : history) {
    if (!pair.is_array() || pair.size() != 2)
      fail("\"history\": expected pairs of a question and its answer");
    messages.push_back(make_message("user", pair[0]));
    messages.push_back(make_message("assistant", pair[1]));
  }
  messages.push_back(
      make_message("user", instruction + (instruction.empty() || input.empty() ? "" : "\n\n") + input));
  messages.push_back(make_message("assistant", output));
  return encode_chat(std::move(messages), fields, codec, fields.list("tools"));
}

struct RowShape {
  const char* name;
  std::array<std::string_view, 6> fields;  // the first marks the shape
  std::vector<Example> (*encode)(Fields&, const TextCodec&);

  bool has(std::string_view field) const {
    return !field.empty() && std::count(fields.begin(), fields.end(), field) > 0;
  }
};

// A row that fits several is the first of them.
constexpr RowShape kRowShapes[] = {
    {"messages", {"messages", "system", "tools"}, encode_messages_row},
    {"text", {"text"}, encode_text_row},
    {"ShareGPT", {"conversations", "system", "tools"}, encode_sharegpt_row},
    {"prompt/completion", {"prompt", "completion", "system", "tools"}, encode_completion_row},
    {"Alpaca", {"instruction", "input", "output", "history", "system", "tools"}, encode_alpaca_row}};

bool fits_columns(const RowShape& shape, const Columns& columns) {
  return std::all_of(columns.begin(), columns.end(),
                     [&](const auto& column) { return shape.has(column.first); });
}

const RowShape& shape_of(const Json& row, const Fields& fields, const Columns& columns) {
  const auto filled = [&](const char* field) { return !is_blank(fields.find(field)); };
  if (columns.empty() && filled("text") && filled("messages"))
    fail(
        "expected either \"text\" or \"messages\", found both; choose one, as in --columns "
        "messages=messages");
  // CSV has no null, so an empty value marks a shape only if nothing else does.
  for (const bool may_be_blank : {false, true}) {
    for (const RowShape& shape : kRowShapes) {
      const Json& mark = fields.find(shape.fields[0]);
      if (mark.is_null() || (is_blank(mark) && !may_be_blank) || !fits_columns(shape, columns)) continue;
      // Alpaca files often carry their formatted prompt as well.
      if (shape.has("prompt") && fields.find("completion").is_null() && filled("instruction")) continue;
      return shape;
    }
  }
  fail(
      "expected \"text\", \"messages\", \"conversations\", \"prompt\" and \"completion\", or \"instruction\" "
      "and \"output\", found {}; map other names as in --columns prompt=question,completion=answer",
      keys_of(row));
}

}  // namespace

RowEncoder::RowEncoder(const TextCodec& codec, std::string_view columns) : codec_(codec) {
  const auto refuse = [columns](std::string_view reason) {
    throw UsageError(fmt::format("--columns {}: {}", columns, reason));
  };
  for (std::string_view rest = columns; !rest.empty();) {
    const std::string_view item = rest.substr(0, rest.find(','));
    rest.remove_prefix(std::min(item.size() + 1, rest.size()));
    const size_t equals = item.find('=');
    if (equals >= item.size() - 1 || item.empty())
      refuse("expected FIELD=COLUMN, as in prompt=question,completion=answer");
    const std::string field(trim_blanks(item.substr(0, equals)));
    if (std::none_of(std::begin(kRowShapes), std::end(kRowShapes),
                     [&](auto& shape) { return shape.has(field); })) {
      refuse(
          quote(field) +
          " is not a field: text, messages, conversations, prompt, completion, instruction, input, output, "
          "history, system or tools");
    }
    if (!columns_.emplace(field, trim_blanks(item.substr(equals + 1))).second)
      refuse(quote(field) + " is given twice");
  }
  if (std::none_of(std::begin(kRowShapes), std::end(kRowShapes),
                   [&](const RowShape& shape) { return fits_columns(shape, columns_); }))
    refuse("these fields belong to different shapes of row");
}

std::vector<Example> RowEncoder::encode(const Json& row) {
  Fields fields(row, columns_);
  for (const auto& [field, column] : columns_) {
    if (fields.find(field).is_null() && !row.contains(column))
      fail("expected the key {} that --columns names, found {}", quote(column), keys_of(row));
  }
  const RowShape& shape = shape_of(row, fields, columns_);
  std::vector<Example> examples = shape.encode(fields, codec_);
  for (const auto& [key, value] : row.get_ref<const Json::object_t&>()) {
    if (is_blank(value) || fields.was_taken(value)) continue;
    if (columns_.empty() && std::find(kRefusedKeys.begin(), kRefusedKeys.end(), key) != kRefusedKeys.end()) {
      fail("the key {} would change what is trained, and is not supported; --columns {}={} leaves it out",
           quote(key), shape.fields[0], shape.fields[0]);
    }
    unused_keys_.add(quote(key));
  }
  if (shapes_.empty()) shared_system_ = fields.system;
  if (shared_system_ != fields.system) shared_system_.reset();
  shapes_.add(shape.name +
              std::string(shape.has("tools") && !codec_.has_chat_template() ? " with no chat template" : ""));
  return examples;
}

}  // namespace temper
