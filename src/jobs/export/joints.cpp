#include "jobs/export/joints.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/utf8.h"
#include "text/chat/chat_format.h"
#include "text/chat/thinking.h"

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
    list += list.empty() ? "" : format.separator;
    list += styled(format.bare_functions ? tool["function"] : tool, format.definitions);
  }
  return list;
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
    for (const Item& item : items) {
      const size_t found = text.find(item.text, at);
      if (found == std::string::npos && item.part == Part::kReasoning) continue;
      if (found == std::string::npos) fail("it leaves out or changes a message");
      joints.emplace_back(Place{before, item.part, item.current}, text.substr(at, found - at));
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
      const Json arguments{{add(Part::kArguments), {1, 2}}};
      items.back().text = styled(arguments, format.arguments);
      message["tool_calls"].push_back(
          {{"id", kIdMark}, {"type", "function"}, {"function", {{"name", name}, {"arguments", arguments}}}});
    }
    messages.push_back(std::move(message));
  }

  bool current_ = false;
};

class JointLearner {
 public:
  explicit JointLearner(const TextCodec& codec) : codec_(codec) {}

  Joints learn(bool with_tools) {
    learn_plain_chats();
    if (codec_.options().thinking != false) attempt([&] { find_think_tags(); });
    if (joints_.think_tags && !thinking_variables(codec_.chat_template_source(), false).empty()) {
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

  const ChatFormat& format(Variant variant) {
    const TextConfig& config = codec_.config();
    const bool own = variant.tools && config.tool_template;
    TextOptions options = codec_.options();
    if (variant.thinking_off) options.thinking = false;
    return formats_
        .try_emplace({own, variant.thinking_off},
                     own ? config.tool_template.value() : config.chat_template.value(), config,
                     codec_.tokenizer(), options)
        .first->second;
  }

  Conversation conversation_of(const Probe& probe, const Json& tools) const {
    Conversation conversation = parse_conversation(probe.messages, tools);
    if (const auto& system = codec_.options().system) add_default_system(conversation, *system);
    return conversation;
  }

  Probe probe_for(std::string_view letters, Variant variant) const {
    return {letters, takes_system_ && (variant.system || needs_system_),
            joints_.tools.value_or(ToolFormat())};
  }

  void learn_chat(std::string_view letters, Variant variant, int tool_count = 2) {
    const Probe probe = probe_for(letters, variant);
    const Json tools = variant.tools ? probe_tools(tool_count) : Json();
    std::string prompt = format(variant).render_prompt(conversation_of(probe, tools));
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
      return attempt([&] { format({}).render_prompt(conversation_of({"U", with_system}, nullptr)); });
    };
    takes_system_ = renders(true);
    needs_system_ = takes_system_ && !renders(false);
    if (!takes_system_)
      inform("The chat template takes no system message, so the Modelfile puts one before the first message");
    variants_ = {{}, {.system = true}};
    learn_in_variants(kPlainChats);
  }

  // What follows the start of a plain answer in `joint`.
  std::string beyond_header(const std::string& joint) const {
    const std::string& header = joints_.texts.at({Part::kUser, Part::kText, false}).at({});
    if (!joint.starts_with(header)) fail("it starts such an answer with another header");
    return joint.substr(header.size());
  }

  void find_think_tags() {
    const Probe probe = probe_for("Ua", {});
    const Example trained = format({}).encode_examples(conversation_of(probe, nullptr)).at(0);
    const auto joints = probe.joints_in(codec_.decode(trained.ids));
    if (joints.at(1).first.after != Part::kReasoning) fail("it leaves out reasoning");
    joints_.think_tags = {std::string(utf8::trim(beyond_header(joints[1].second))),
                          std::string(utf8::trim(joints.at(2).second))};
    if (joints_.think_tags->open.empty() || joints_.think_tags->close.empty()) fail("it has no think tags");
  }

  ToolFormat find_tool_format() {
    const Json tools = probe_tools(2);
    const Probe probe = probe_for("UCR", {});
    const std::string prompt = format({.tools = true}).render_prompt(conversation_of(probe, tools));
    const auto find = [&](const Json& value, JsonStyle style) { return prompt.find(styled(value, style)); };
    const auto style_of = [&](const Json& value) {
      const auto* style = std::ranges::find_if(
          kJsonStyles, [&](JsonStyle each) { return find(value, each) != std::string::npos; });
      return style == std::end(kJsonStyles) ? std::nullopt : std::optional(*style);
    };
    const bool bare = !style_of(tools[0]);
    const auto definition = [&](int i) { return bare ? tools[i]["function"] : tools[i]; };
    const std::optional<JsonStyle> definitions = style_of(definition(0));
    const std::optional<JsonStyle> arguments = style_of(Json::parse(probe.items.at(2).text));
    if (!definitions || !arguments) fail("it does not write tools and calls as JSON");
    const size_t first_end = find(definition(0), *definitions) + styled(definition(0), *definitions).size();
    return {.definitions = *definitions,
            .arguments = *arguments,
            .bare_functions = bare,
            .separator = prompt.substr(first_end, find(definition(1), *definitions) - first_end),
            .quotes_results = find(probe.items.at(3).text, {}) != std::string::npos};
  }

  void learn_tools() {
    joints_.tools = find_tool_format();
    add_variants([](Variant& variant) { variant.tools = true; });
    learn_in_variants(kPlainChats);
    learn_chats(kCallingChats, {.tools = true});
    for (const int count : {1, 3}) learn_chat("U", {.tools = true}, count);
    const std::string opening =
        beyond_header(joints_.texts.at({Part::kUser, Part::kName, false}).at({.tools = true}));
    joints_.tools->call_tag = utf8::trim(std::string_view(opening).substr(0, opening.find('{')));
  }

  const TextCodec& codec_;
  std::map<std::pair<bool, bool>, ChatFormat> formats_;  // by the tools' own template, and thinking off
  bool takes_system_ = true, needs_system_ = false;
  std::vector<Variant> variants_;
  Joints joints_;
};

}  // namespace

Joints learn_joints(const TextCodec& codec, bool with_tools) { return JointLearner(codec).learn(with_tools); }

std::optional<std::vector<int32_t>> sample_chat_prompt(const TextCodec& codec) {
  for (const bool with_system : {false, true}) {
    try {
      return codec.encode_chat_prompt(Probe("U", with_system).messages);
    } catch (const Error&) {
      continue;  // some templates insist on a system message
    }
  }
  return std::nullopt;
}

}  // namespace temper
