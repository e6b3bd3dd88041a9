// The chat template is not translated. It is run on probes, and the text between their messages is kept.

#include "export/modelfile.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "text/text_config.h"
#include "text/tokenizer/tokenizer.h"

namespace temper {
namespace {

constexpr std::string_view kSystemProbe = "Sys7c41e9";

std::string probe_text(int index) { return fmt::format("Msg7c41e9x{}x", index); }

// `count` messages, the user's and the assistant's in turn.
Json probe_chat(int count, bool with_system) {
  Json messages = Json::array();
  if (with_system) messages.push_back({{"role", "system"}, {"content", kSystemProbe}});
  for (int i = 0; i < count; ++i)
    messages.push_back({{"role", i % 2 == 0 ? "user" : "assistant"}, {"content", probe_text(i)}});
  return messages;
}

// What stands around the messages of a prompt, with kSystemProbe for the system's text. Templates put that
// before the first message, into it, or into the last.
struct Joints {
  std::string only, first, middle, last;  // before a user's message
  std::string answer;                     // before an assistant's
  std::string end;

  std::string probe_prompt(int count) const {
    std::string text = (count == 1 ? only : first) + probe_text(0);
    for (int i = 1; i < count; ++i)
      text += (i % 2 == 1 ? answer : i + 1 == count ? last : middle) + probe_text(i);
    return text + end;
  }
};

std::vector<std::string> between_messages(const std::string& prompt, int count) {
  std::vector<std::string> gaps;
  size_t at = 0;
  for (int i = 0; i < count; ++i) {
    const size_t found = prompt.find(probe_text(i), at);
    if (found == std::string::npos) fail("it leaves out or changes a message");
    gaps.push_back(prompt.substr(at, found - at));
    at = found + probe_text(i).size();
  }
  gaps.push_back(prompt.substr(at));
  return gaps;
}

Joints find_joints(const TextCodec& codec, bool with_system) {
  const auto prompt = [&](int count) { return codec.render_chat_prompt(probe_chat(count, with_system)); };
  const std::vector<std::string> gaps = between_messages(prompt(5), 5);
  const Joints joints{between_messages(prompt(1), 1)[0], gaps[0], gaps[2], gaps[4], gaps[1], gaps[5]};
  for (const int count : {1, 3, 5, 9}) {
    if (joints.probe_prompt(count) != prompt(count)) fail("what it writes around a message varies");
  }
  if (with_system && prompt(1).find(kSystemProbe) == std::string::npos)
    fail("it leaves out the system's text");
  return joints;
}

std::optional<Joints> joints_if_taken(const TextCodec& codec, bool with_system) {
  try {
    return find_joints(codec, with_system);
  } catch (const Error&) {
    return std::nullopt;
  }
}

// An action that prints `text`. The escapes keep it from ending the action or the Modelfile's quotes, and
// from losing the characters that Ollama drops as unprintable.
std::string go_literal(std::string_view text) {
  if (text.empty()) return "";
  std::string escaped;
  for (const unsigned char byte : text) {
    const bool plain = byte >= ' ' && byte <= '~' && byte != '"' && byte != '\\';
    escaped += plain ? std::string(1, byte) : byte == '\n' ? "\\n" : fmt::format("\\x{:02x}", byte);
  }
  return "{{ \"" + escaped + "\" }}";
}

std::string go_text(std::string_view text) {
  const size_t at = text.find(kSystemProbe);
  if (at == std::string_view::npos) return go_literal(text);
  return go_literal(text.substr(0, at)) + "{{ $.System }}" + go_text(text.substr(at + kSystemProbe.size()));
}

std::string go_choice(const char* condition, const std::string& yes, const std::string& no) {
  if (yes == no) return yes;
  return fmt::format("{{{{ if {} }}}}{}{{{{ else }}}}{}{{{{ end }}}}", condition, yes, no);
}

// The assistant's message at the end of a chat is left open, to be continued. One at the start, where Ollama
// has cut a long chat, follows an empty message of the user's.
std::string go_template(const Joints& plain, const Joints& with_system) {
  const auto joint = [&](std::string Joints::* which) {
    return go_choice("$.System", go_text(with_system.*which), go_text(plain.*which));
  };
  const std::string opening = go_choice("$last", joint(&Joints::only), joint(&Joints::first));
  const std::string later = go_choice("$last", joint(&Joints::last), joint(&Joints::middle));
  return "{{- $first := true }}\n"
         "{{- range $i, $_ := .Messages }}{{ if ne .Role \"system\" }}\n"
         "{{- $last := eq (len (slice $.Messages $i)) 1 }}\n"
         "{{- if $first }}" +
         opening +
         "\n"
         "{{- else if ne .Role \"assistant\" }}" +
         later +
         "{{ end }}\n"
         "{{- if eq .Role \"assistant\" }}" +
         joint(&Joints::answer) +
         "{{ end }}\n"
         "{{- .Content }}{{ $first = false }}\n"
         "{{- if and $last (ne .Role \"assistant\") }}" +
         joint(&Joints::end) +
         "{{ end }}\n"
         "{{- end }}{{ end }}";
}

std::string template_of(const TextCodec& codec) {
  if (!codec.has_chat_template()) return "{{ .Prompt }}";
  std::optional<Joints> with_system = joints_if_taken(codec, true);
  // A template that insists on a system message gets an empty one.
  Joints plain =
      with_system ? joints_if_taken(codec, false).value_or(*with_system) : find_joints(codec, false);
  if (!with_system) {
    inform("The chat template takes no system message, so the Modelfile puts one before the first message");
    with_system = plain;
    for (std::string* joint : {&with_system->only, &with_system->first})
      *joint += fmt::format("{}\n\n", kSystemProbe);
  }
  const std::string bos = codec.decode(codec.tokenizer().prefix());  // Ollama adds it
  for (std::string* joint : {&plain.only, &plain.first, &with_system->only, &with_system->first}) {
    if (joint->starts_with(bos)) joint->erase(0, bos.size());
  }
  if (codec.chat_template_source().find("tools") != std::string::npos)
    inform("The Modelfile's template has no place for tools; the chat template in the GGUF file is whole");
  return go_template(plain, *with_system);
}

}  // namespace

std::optional<std::vector<int32_t>> sample_chat_prompt(const TextCodec& codec) {
  for (const bool with_system : {false, true}) {
    try {
      return codec.encode_chat_prompt(probe_chat(1, with_system));
    } catch (const Error&) {
      continue;  // some templates insist on a system message
    }
  }
  return std::nullopt;
}

bool fits_in_modelfile(std::string_view value) {
  return std::ranges::none_of(value,
                              [](unsigned char byte) { return byte < ' ' || byte == '"' || byte == 127; });
}

std::string modelfile(const TextCodec& codec, const Path& model, const Path& adapter) {
  TEMPER_ASSERT(fits_in_modelfile(model.string()) && fits_in_modelfile(adapter.string()));
  std::string text = fmt::format("FROM \"{}\"\n", model.string());
  if (!adapter.empty()) text += fmt::format("ADAPTER \"{}\"\n", adapter.string());
  try {
    text += fmt::format("TEMPLATE \"\"\"{}\"\"\"\n", template_of(codec));
  } catch (const Error& error) {
    warn(
        "the Modelfile has no TEMPLATE, which you must add: the chat template cannot be put in Go's "
        "language, "
        "since {}",
        error.what());
  }
  for (const int32_t id : codec.config().stops) {
    const std::string stop = codec.decode(std::array{id});
    if (stop.empty()) continue;
    if (fits_in_modelfile(stop)) {
      text += fmt::format("PARAMETER stop \"{}\"\n", stop);
    } else {
      warn("a Modelfile cannot quote the stop token {:?}, so only the GGUF file has it", stop);
    }
  }
  return text;
}

}  // namespace temper
