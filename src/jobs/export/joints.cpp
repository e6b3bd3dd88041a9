#include "jobs/export/joints.h"

#include <algorithm>
#include <functional>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/strings.h"
#include "text/chat/answer_syntax.h"
#include "text/jinja/template.h"
#include "text/tokenizer/tokenizer.h"

namespace temper {
namespace {

// A chat is a letter for each message. U: the user's. A: an answer. C, D: one call, and two. T: a text and a
// call. R: a result. A small letter has reasoning too.
using Chats = std::initializer_list<std::string_view>;
const Chats kPlainChats{"U", "UAU", "UAUAU", "UAUAUAUAU"};
const Chats kCallingChats{"UCR", "UCRAU", "UCRCR", "UCRCRAU", "UAUCR", "UCRAUCR"};

constexpr JsonStyle kJsonStyles[] = {{}, {true}, {true, 2}, {true, 4}, {true, 0, true}};

std::string styled(const Json& value, JsonStyle style) {
  if (style.indent > 0 || !style.spaces) return to_text(value, style.indent > 0 ? style.indent : -1);
  const jinja::Template writer(style.python ? "{{ value }}" : "{{ value | tojson }}", "a probe");
  return writer.render({{"value", value}}, Json::object()).text;
}

Json probe_tools(int count) {
  Json tools;
  for (int i = 0; i < count; ++i) {
    const Json parameters{{"type", "object"}, {"properties", {{"key", {{"type", "string"}}}}}};
    tools.push_back({{"type", "function"},
                     {"function",
                      {{"name", fmt::format("tool7c41e9x{}", i)},
                       {"description", "A probe."},
                       {"parameters", parameters}}}});
  }
  return tools;
}

std::string tool_list(const Json& tools, const ToolFormat& format) {
  std::string list;
  for (const Json& tool : tools) {
    const Json& function = tool["function"];
    const std::string name = function["name"], description = function["description"];
    if (format.notation == ToolNotation::kTypescript) {
      list += fmt::format("// {}\ntype {} = (_: {{\nkey?: string,\n}}) => any;\n\n", description, name);
    } else if (format.notation == ToolNotation::kXml) {
      list += fmt::format(
          "\n<function>\n<name>{}</name>\n<description>{}</"
          "description>\n<parameters>\n<parameter>\n<name>key</name>\n"
          "<type>string</type>\n</parameter>\n</parameters>\n</function>",
          name, description);
    } else {
      list += (list.empty() ? "" : format.separator) +
              styled(format.bare_functions ? function : tool, format.definitions);
    }
  }
  return list;
}

std::string argument_text(const std::string& key, const Json& value, const ToolFormat& format) {
  if (!format.keyed) return styled({{key, value}}, format.arguments);
  const KeyedArguments& keyed = *format.keyed;
  return keyed.before_key + key + keyed.after_key + styled(value, format.arguments) + keyed.after_value;
}

struct Probe {
  struct Item {
    Part part;
    bool current;
    std::string text;
  };

  Probe(std::string_view letters, bool with_system, const ToolFormat& format = {}) {
    if (with_system) messages.push_back({{"role", "system"}, {"content", kSystemMark}});
    for (size_t i = 0; i < letters.size(); ++i) {
      current_ = i >= letters.rfind('U');
      if (letters[i] == 'U') {
        const Part part = i + 1 == letters.size() ? Part::kFinalUser : Part::kUser;
        messages.push_back({{"role", "user"}, {"content", add(part)}});
      } else if (letters[i] == 'R') {
        const std::string result = add(Part::kResult);
        if (format.quotes_results) items.back().text = to_text(result);
        messages.push_back({{"role", "tool"}, {"content", result}, {"tool_call_id", kIdMark}});
      } else {
        add_answer(letters[i], format);
      }
    }
  }

  // The text before each item, and after the last. Reasoning that `text` lacks is passed over.
  std::vector<std::pair<Place, std::string>> joints_in(const std::string& text) const {
    std::vector<std::pair<Place, std::string>> joints;
    Part before = Part::kStart;
    size_t at = 0;
    std::string name;  // of the last call
    for (const Item& item : items) {
      const size_t found = text.find(item.text, at);
      if (found == std::string::npos && item.part == Part::kReasoning) continue;
      if (found == std::string::npos) fail("it leaves out or changes a message");
      std::string joint = text.substr(at, found - at);
      if (!name.empty() && contains(joint, name)) joint.replace(joint.find(name), name.size(), kNameMark);
      if (item.part == Part::kName) name = item.text;
      joints.emplace_back(Place{before, item.part, item.current}, std::move(joint));
      before = item.part == Part::kFinalUser ? Part::kUser : item.part;
      at = found + item.text.size();
    }
    joints.emplace_back(Place{before, Part::kEnd, true}, text.substr(at));
    return joints;
  }

  Json messages = Json::array();
  std::vector<Item> items;

 private:
  std::string add(Part part) {
    return items.emplace_back(Item{part, current_, fmt::format("Msg7c41e9x{}x", items.size())}).text;
  }

  void add_answer(char letter, const ToolFormat& format) {
    Json message{{"role", "assistant"}, {"content", ""}};
    const char kind = static_cast<char>(std::toupper(letter));
    if (kind != letter) message["reasoning_content"] = add(Part::kReasoning);
    if (kind == 'A' || kind == 'T') message["content"] = add(Part::kText);
    for (int calls = kind == 'A' ? 0 : kind == 'D' ? 2 : 1; calls > 0; --calls) {
      const std::string name = add(Part::kName);
      const std::string key = add(Part::kArguments);
      const Json arguments{{key, {1, 2}}};
      items.back().text = argument_text(key, arguments[key], format);
      message["tool_calls"].push_back(
          {{"id", kIdMark}, {"type", "function"}, {"function", {{"name", name}, {"arguments", arguments}}}});
    }
    messages.push_back(std::move(message));
  }

  bool current_ = false;
};

class JointLearner {
 public:
  explicit JointLearner(const TextCodec& codec) : codec_(codec), may_think_(!has_thinking_off(codec)) {}

  Joints learn(bool with_tools) {
    find_think_tags();
    learn_plain_chats();
    if (joints_.think_tags && codec_.has_thinking_switch()) {
      attempt([&] {
        add_variants([](Variant& variant) { variant.thinking_off = true; });
        learn_in_variants(kPlainChats);
      });
    }
    attempt([&] { learn_in_variants({"UaU", "UaUaU"}); });
    if (with_tools && attempt([&] { learn_tools(); })) {
      for (const Chats chats : {kCallingChats, Chats{"UDRR", "UDRRAU"}, Chats{"UTR", "UTRAU"},
                                Chats{"UCRU", "UCRUAU"}, Chats{"UcR", "UcRcR", "UcRaU"}, Chats{"UtR"}}) {
        // One at a time, since Mistral's has no place for a system message once a result follows.
        for (const Variant variant : std::vector(variants_)) {
          if (variant.tools) attempt([&] { learn_chats(chats, variant); });
        }
      }
    }
    const std::string bos = codec_.decode(codec_.tokenizer().prefix());
    for (auto& [place, texts] : joints_.texts) {
      if (place.before != Part::kStart) continue;
      for (auto& [variant, text] : texts) {
        if (text.starts_with(bos)) text.erase(0, bos.size());
        if (variant.system && !takes_system_) text += fmt::format("{}\n\n", kSystemMark);
      }
    }
    return joints_;
  }

 private:
  // What `step` has learnt is forgotten if it fails.
  bool attempt(const std::function<void()>& step) {
    const auto before = std::pair(joints_, variants_);
    try {
      step();
      return true;
    } catch (const Error&) {
      std::tie(joints_, variants_) = before;
      return false;
    }
  }

  void add_variants(const std::function<void(Variant&)>& change) {
    for (Variant variant : std::vector(variants_)) {
      change(variant);
      variants_.push_back(variant);
    }
  }

  // Ollama asks a model that has think tags to think, unless its user says otherwise.
  std::string prompt_for(const Json& messages, const Json& tools, Variant variant = {}) const {
    const Json kwargs = joints_.think_tags ? Json{{kEnableThinking, !variant.thinking_off}} : Json();
    return codec_.render_chat_prompt(messages, tools, kwargs);
  }

  Probe probe_for(std::string_view letters, Variant variant) const {
    return {letters, takes_system_ && (variant.system || needs_system_),
            joints_.tools.value_or(ToolFormat())};
  }

  void learn_chat(std::string_view letters, Variant variant, int tool_count = 2) {
    const Probe probe = probe_for(letters, variant);
    const Json tools = variant.tools ? probe_tools(tool_count) : Json();
    std::string prompt = prompt_for(probe.messages, tools, variant);
    if (variant.tools) {
      const std::string list = tool_list(tools, joints_.tools.value());
      const size_t at = prompt.find(list);
      if (at == std::string::npos) fail("what it writes around a tool varies");
      prompt.replace(at, list.size(), kToolsMark);
    }
    for (const auto& [place, text] : probe.joints_in(prompt)) {
      if (joints_.texts[place].try_emplace(variant, text).first->second != text)
        fail("what it writes around a message varies");
    }
  }

  void learn_chats(Chats chats, Variant variant) {
    for (const std::string_view letters : chats) learn_chat(letters, variant);
  }

  void learn_in_variants(Chats chats) {
    for (const Variant variant : variants_) learn_chats(chats, variant);
  }

  // A template that insists on a system message gets an empty one.
  void learn_plain_chats() {
    const auto renders = [&](bool with_system) {
      return attempt([&] { prompt_for(Probe("U", with_system).messages, nullptr); });
    };
    takes_system_ = renders(true);
    needs_system_ = takes_system_ && !renders(false);
    if (!takes_system_)
      inform("The chat template takes no system message, so the Modelfile puts one before the first message");
    variants_ = {{}, {.system = true}};
    learn_in_variants(kPlainChats);
  }

  // A tune on reasoning has learnt <think> blocks even if its template knows none.
  void find_think_tags() {
    const AnswerSyntax& syntax = codec_.answer_syntax();
    if (!may_think_ || syntax.think_tags.empty() || (!syntax.has_own_tags && codec_.thinking() != true))
      return;
    const auto& [open, close] = syntax.think_tags.front();
    joints_.think_tags = {with_tokens_spelled(open), with_tokens_spelled(close)};
  }

  std::optional<KeyedArguments> find_keyed_arguments(const CallSyntax& syntax) const {
    KeyedArguments keyed{with_tokens_spelled(syntax.key_open), with_tokens_spelled(syntax.key_close),
                         with_tokens_spelled(syntax.value_close)};
    if (syntax.notation == CallSyntax::Notation::kPython) {
      keyed = {.after_key = "=", .separator = ", ", .python_strings = true};
    } else if (syntax.notation != CallSyntax::Notation::kTags) {
      return std::nullopt;
    }
    Json messages = probe_for("UCR", {}).messages;
    messages[messages.size() - 2]["tool_calls"][0]["function"]["arguments"] = {{"key", true}};
    keyed.python_words = contains(prompt_for(messages, probe_tools(1)), "key" + keyed.after_key + "True");
    return keyed;
  }

  ToolFormat find_tool_format() {
    const Json tools = probe_tools(2);
    const Probe probe = probe_for("UCR", {});
    const std::string prompt = prompt_for(probe.messages, tools);
    const auto find = [&](const Json& value, JsonStyle style) { return prompt.find(styled(value, style)); };
    const auto style_of = [&](const Json& value) {
      const auto* style = std::ranges::find_if(
          kJsonStyles, [&](JsonStyle each) { return find(value, each) != std::string::npos; });
      return style == std::end(kJsonStyles) ? std::nullopt : std::optional(*style);
    };
    ToolFormat format{.bare_functions = !style_of(tools[0]),
                      .quotes_results = find(probe.items.at(3).text, {}) != std::string::npos};
    if (const std::vector<CallSyntax>& calls = codec_.answer_syntax(true).calls; !calls.empty()) {
      format.keyed = find_keyed_arguments(calls.front());
      const std::string open = with_tokens_spelled(calls.front().open);
      if (!codec_.answer_syntax().channels)
        format.call_tag = trim_blanks(std::string_view(open).substr(0, open.find('{')));
    }
    const std::optional<JsonStyle> arguments =
        style_of(format.keyed ? Json{1, 2} : Json::parse(probe.items.at(2).text));
    if (!arguments) fail("it writes calls in an unknown way");
    format.arguments = *arguments;
    for (const ToolNotation notation : {ToolNotation::kTypescript, ToolNotation::kXml}) {
      if (contains(prompt, tool_list(tools, {notation}))) format.notation = notation;
    }
    if (format.notation != ToolNotation::kJson) return format;

    const auto definition = [&](int i) { return format.bare_functions ? tools[i]["function"] : tools[i]; };
    const std::optional<JsonStyle> definitions = style_of(definition(0));
    if (!definitions) fail("it does not write tools as JSON");
    const size_t first_end = find(definition(0), *definitions) + styled(definition(0), *definitions).size();
    format.definitions = *definitions;
    format.separator = prompt.substr(first_end, find(definition(1), *definitions) - first_end);
    return format;
  }

  void learn_tools() {
    joints_.tools = find_tool_format();
    add_variants([](Variant& variant) { variant.tools = true; });
    learn_in_variants(kPlainChats);
    learn_chats(kCallingChats, {.tools = true});
    for (const int count : {1, 3}) learn_chat("U", {.tools = true}, count);
  }

  const TextCodec& codec_;
  bool may_think_;
  bool takes_system_ = true, needs_system_ = false;
  std::vector<Variant> variants_;
  Joints joints_;
};

}  // namespace

Joints learn_joints(const TextCodec& codec, bool with_tools) { return JointLearner(codec).learn(with_tools); }

bool has_thinking_off(const TextCodec& codec) {
  if (!codec.has_thinking_switch()) return false;
  if (codec.thinking()) return codec.thinking() == false;
  const auto usual = sample_chat_prompt(codec);
  return usual == sample_chat_prompt(codec, false) && usual != sample_chat_prompt(codec, true);
}

std::optional<std::vector<int32_t>> sample_chat_prompt(const TextCodec& codec, std::optional<bool> thinking) {
  for (const bool with_system : {false, true}) {
    try {
      return codec.encode_chat_prompt(Probe("U", with_system).messages, nullptr,
                                      {{kEnableThinking, or_null(thinking)}});
    } catch (const Error&) {
      continue;  // some templates insist on a system message
    }
  }
  return std::nullopt;
}

}  // namespace temper
