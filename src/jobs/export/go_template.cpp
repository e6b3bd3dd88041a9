#include "jobs/export/joints.h"

#include <fmt/format.h>

#include <algorithm>

namespace temper {
namespace {

// The values of the template's variable $before.
const std::map<Part, std::string_view> kPartNames{
    {Part::kStart, "start"},  {Part::kUser, "user"}, {Part::kReasoning, "reasoning"},
    {Part::kText, "text"},    {Part::kName, "name"}, {Part::kArguments, "arguments"},
    {Part::kResult, "result"}};

bool is_plain(unsigned char byte) { return byte >= ' ' && byte <= '~' && byte != '"' && byte != '\\'; }

std::string action(std::string_view code) { return fmt::format("{{{{ {} }}}}", code); }

// The escapes keep a text from ending the action or the Modelfile's quotes, and from losing the characters
// that Ollama drops as unprintable.
std::string go_literal(std::string_view text) {
  if (text.empty()) return "";
  std::string escaped;
  for (const unsigned char byte : text)
    escaped += is_plain(byte) ? std::string(1, byte) : byte == '\n' ? "\\n" : fmt::format("\\x{:02x}", byte);
  return action('"' + escaped + '"');
}

std::string go_text(std::string_view text) {
  for (const auto& [mark, code] :
       {std::pair(kSystemMark, "$.System"), std::pair(kIdMark, "$id"), std::pair(kNameMark, "$name"),
        std::pair(kToolsMark, R"(template "tools" $.Tools)")}) {
    if (const size_t at = text.find(mark); at != std::string_view::npos)
      return go_text(text.substr(0, at)) + action(code) + go_text(text.substr(at + mark.size()));
  }
  return go_literal(text);
}

std::string go_choice(std::string_view condition, const std::string& yes, const std::string& no = "") {
  if (yes == no) return yes;
  return action(fmt::format("if {}", condition)) + yes + (no.empty() ? "" : "{{ else }}" + no) + "{{ end }}";
}

constexpr const char* kPythonCases = R"(
{{- else if eq $c "\x22" }}'{{ $quoted = not $quoted }}
{{- else if and (eq $c "\\") (eq (slice $rest 1 2) "\x22") }}{{ "\x22" }}{{ $skip = $c }}
{{- else if and (not $quoted) (eq $c "t" "f" "n") }}{{ $skip = "..." }}
{{- if eq $c "t" }}True{{ else if eq $c "n" }}None{{ else }}False{{ $skip = "...." }}{{ end }})";

// Defines a template that rewrites compact JSON in a style, a byte at a time, and undoes Go's escapes of <, >
// and &. The language has no arithmetic, so $skip counts by its length.
std::string go_json_writer(std::string_view name, JsonStyle style) {
  const std::string space = go_literal(style.spaces ? " " : "");
  const std::string line = R"({{ "\n" }}{{ $pad }})";
  std::string text = action(fmt::format("define \"{}\"", name)) + R"(
{{- $quoted := false }}{{ $skip := "" }}{{ $pad := "" }}
{{- range $i := len $ }}{{ $rest := slice $ $i }}{{ $c := slice $rest 0 1 }}
{{- if $skip }}{{ $skip = slice $skip 1 }})" +
                     (style.python ? kPythonCases : "") + R"(
{{- else if eq $c "\\" }}{{ $c = slice $rest 0 2 }}{{ if eq $c "\\u" }}{{ $c = slice $rest 0 6 }}{{ end }}
{{- if eq $c "\\u003c" }}<{{ else if eq $c "\\u003e" }}>{{ else if eq $c "\\u0026" }}&{{ else }}{{ $c }}{{ end }}
{{- $skip = slice $c 1 }}
{{- else if eq $c "\x22" }}{{ $c }}{{ $quoted = not $quoted }}
{{- else if $quoted }}{{ $c }}
{{- else if eq $c ":" }}:)" +
                     space + R"(
{{- else if eq $c "," }},)" +
                     (style.indent > 0 ? line : space);
  if (style.indent > 0) {
    text += R"(
{{- else if eq $c "{" "[" }}{{ $pair := slice $rest 0 2 }}
{{- if eq $pair "{}" "[]" }}{{ $pair }}{{ $skip = $c }}{{ else }}{{ $c }})" +
            action(fmt::format("$pad = print $pad \"{}\"", std::string(style.indent, ' '))) + line +
            R"({{ end }}
{{- else if eq $c "}" "]" }})" +
            action(fmt::format("$pad = slice $pad {}", style.indent)) + line + "{{ $c }}";
  }
  return text + "\n{{- else }}{{ $c }}{{ end }}{{ end }}{{ end -}}\n";
}

// Runs code with $key and $value for each of the parameters $p. Ollama keeps no order of a tool's keys, so
// the required ones come first.
std::string go_properties(const std::string& if_required, const std::string& otherwise) {
  return R"(
{{- range $name := $p.Required }}{{ range $key, $value := $p.Properties }}
{{- if eq $key $name }})" +
         if_required + R"({{ end }}{{ end }}{{ end }}
{{- range $key, $value := $p.Properties }}{{ $done := false }}
{{- range $name := $p.Required }}{{ if eq $key $name }}{{ $done = true }}{{ end }}{{ end }}
{{- if not $done }})" +
         otherwise + "{{ end }}{{ end }}";
}

// The next three write $tool, whose parameters are $p.

std::string go_json_tool(const ToolFormat& format) {
  const std::string property = R"({{ $s = printf "%s,%s:%s" $s (json $key) (json $value) }})";
  return R"({{ $s := "" }})" + go_properties(property, property) + R"(
{{- if $s }}{{ $s = slice $s 1 }}{{ end }}{{ $s = printf `"type":%s,"properties":{%s}` (json $p.Type) $s }}
{{- if ne (json $p.Required) "null" }}{{ $s = printf `%s,"required":%s` $s (json $p.Required) }}{{ end }}
{{- if $p.Defs }}{{ $s = printf `%s,"$defs":%s` $s (json $p.Defs) }}{{ end }}
{{- $s = printf `"parameters":{%s}` $s }}
{{- with $tool.Function.Description }}{{ $s = printf `"description":%s,%s` (json .) $s }}{{ end }}
{{- $s = printf `{"name":%s,%s}` (json $tool.Function.Name) $s }}
{{- if $i }})" +
         go_literal(format.separator) + "{{ end }}" +
         (format.bare_functions ? "" : R"({{ $s = printf `{"type":"function","function":%s}` $s }})") +
         "\n{{- template \"definition\" $s }}";
}

// Ollama passes on no defaults.
std::string go_typescript_tool() {
  const std::string name = R"({{ with $value.Description }}// {{ . }}{{ "\n" }}{{ end }}{{ $key }})";
  const std::string type = R"(: {{ $type := print $value.Type }}
{{- if and (eq $type "string") $value.Enum }}
{{- range $n, $choice := $value.Enum }}{{ if $n }} | {{ end }}{{ print "\x22" $choice "\x22" }}{{ end }}
{{- else if and (eq $type "array") (eq (printf "%T" $value.Items) "map[string]interface {}") }}
{{- $item := print (index $value.Items "type") }}
{{- if eq $item "integer" }}number{{ else if eq $item "string" "number" "boolean" }}{{ $item }}{{ else }}any{{ end }}[]
{{- else if eq $type "object" }}object{{ else }}{{ toTypeScriptType $value }}{{ end }},{{ "\n" }})";
  return R"(// {{ $tool.Function.Description }}{{ "\n" }}type {{ $tool.Function.Name }} = (
{{- if $p.Properties }}_: {{ "{\n" }})" +
         go_properties(name + type, name + "?" + type) + R"({{ "}" }}{{ end }}) => any;{{ "\n\n" }})";
}

std::string go_xml_tool() {
  const auto element = [](std::string_view tag, std::string_view value, const std::string& content) {
    return action(fmt::format("with {}", value)) + go_literal(fmt::format("\n<{}>", tag)) + content +
           go_literal(fmt::format("</{}>", tag)) + "{{ end }}";
  };
  const std::string text = "{{ . }}", json = R"({{ template "value" (json .) }})";
  const std::string property =
      go_literal("\n<parameter>") + element("name", "$key", text) + element("type", "$value.Type", text) +
      element("description", "$value.Description", text) + element("enum", "$value.Enum", json) +
      element("items", "$value.Items", json) + element("properties", "$value.Properties", json) +
      go_literal("\n</parameter>");
  return go_literal("\n<function>") + element("name", "$tool.Function.Name", text) +
         element("description", "$tool.Function.Description", text) + go_literal("\n<parameters>") +
         go_properties(property, property) + element("required", "$p.Required", json) +
         go_literal("\n</parameters>\n</function>");
}

constexpr const char* kPythonString = R"('{{ range $i := len $value }}{{ $c := slice (slice $value $i) 0 1 }}
{{- if eq $c "\\" "'" }}\{{ $c }}{{ else if eq $c "\n" }}\n{{ else if eq $c "\r" }}\r{{ else }}{{ $c }}{{ end }}{{ end }}')";

constexpr const char* kPythonWords = R"({{ else if eq (json $value) "true" }}True
{{- else if eq (json $value) "false" }}False{{ else if eq (json $value) "null" }}None)";

// Defines "arguments", which takes a call's.
std::string go_arguments_writer(const ToolFormat& format) {
  const std::string start = go_json_writer("value", format.arguments) + R"({{ define "arguments" }})";
  if (!format.keyed) return start + "{{ template \"value\" (json $) }}{{ end -}}\n";
  const KeyedArguments& keyed = *format.keyed;
  return start + "{{ $later := false }}{{ range $key, $value := $ }}" +
         go_choice("$later", go_literal(keyed.separator)) + "{{ $later = true }}" +
         go_literal(keyed.before_key) + "{{ $key }}" + go_literal(keyed.after_key) + R"(
{{- if eq (printf "%T" $value) "string" }})" +
         (keyed.python_strings ? kPythonString : "{{ $value }}") + (keyed.python_words ? kPythonWords : "") +
         R"({{ else }}{{ template "value" (json $value) }}{{ end }})" + go_literal(keyed.after_value) +
         "{{ end }}{{ end -}}\n";
}

std::string go_tool_writers(const ToolFormat& format) {
  const bool is_json = format.notation == ToolNotation::kJson;
  return (is_json ? go_json_writer("definition", format.definitions) : "") + go_arguments_writer(format) +
         R"({{ define "tools" }}{{ range $i, $tool := $ }}{{ $p := $tool.Function.Parameters }})" +
         (is_json                                 ? go_json_tool(format)
          : format.notation == ToolNotation::kXml ? go_xml_tool()
                                                  : go_typescript_tool()) +
         "{{ end }}{{ end -}}\n";
}

// Ollama finds the tags of calls and of reasoning, to parse them out of an answer, in the bare text beside
// these two fields. That text is never written.
std::string go_tag_declarations(const Joints& joints) {
  const auto can_stand_bare = [](const std::string& tag) {
    return std::ranges::all_of(tag, is_plain) && tag.find('{') == std::string::npos;
  };
  std::string text;
  if (joints.tools && can_stand_bare(joints.tools->call_tag))
    text += "{{ if .ToolCalls }}" + joints.tools->call_tag + "{{ end }}";
  if (const auto& tags = joints.think_tags; tags && can_stand_bare(tags->open + tags->close))
    text += "{{ range .Messages }}" + tags->open + "{{ .Thinking }}" + tags->close + "{{ end }}";
  return text.empty() ? "" : "{{ if false }}" + text + "{{ end -}}\n";
}

class GoTemplateWriter {
 public:
  explicit GoTemplateWriter(const Joints& joints) : joints_(joints) {}

  // The assistant's message at the end of a chat is left open, to be continued. One at the start, where
  // Ollama has cut a long chat, follows an empty message of the user's.
  std::string write() const {
    const std::string is_user = joints_.tools ? R"(eq $m.Role "user")" : R"(eq $m.Role "user" "tool")";
    std::string text = (joints_.tools ? go_tool_writers(*joints_.tools) : "") + go_tag_declarations(joints_);
    text += R"({{ $before := "start" }}{{ $id := "" }}{{ $name := "" }}{{ $lastUser := 0 }}
{{- range $i, $m := $.Messages }})" +
            go_choice(is_user, "{{ $lastUser = $i }}") + R"({{ end }}
{{- range $i, $m := $.Messages }}{{ $current := ge $i $lastUser }}
{{- if )" + is_user +
            " }}" +
            go_choice("eq (len (slice $.Messages $i)) 1", joint(Part::kFinalUser), joint(Part::kUser)) +
            content(Part::kUser, "$m.Content") + R"(
{{- else if ne $m.Role "system" }}{{ if eq $before "start" }})" +
            variants({Part::kStart, Part::kUser, false}) + content(Part::kUser, "") +
            "{{ end }}\n{{- \"\" }}";
    text += joints_.tools ? go_choice(R"(eq $m.Role "tool")", result(), answer()) : answer();
    return text + "\n{{- end }}{{ end }}\n{{- $current := true }}" +
           go_choice(R"(eq $before "user" "result")", joint(Part::kEnd));
  }

 private:
  bool knows(Part before, Part after, bool current) const {
    return joints_.texts.contains({before, after, current});
  }

  // What was learnt only with tools also serves for calls in a chat that offers none.
  std::string variants(const Place& place) const {
    const std::map<Variant, std::string>& texts = joints_.texts.at(place);
    const auto text = [&](Variant variant) {
      for (const bool thinking_off : {variant.thinking_off, false}) {
        for (const bool tools : {variant.tools, !variant.tools}) {
          const auto found = texts.find({variant.system, tools, thinking_off});
          if (found != texts.end()) return go_text(found->second);
        }
      }
      return go_text(texts.begin()->second);
    };
    const auto by_system = [&](bool tools, bool off) {
      return go_choice("$.System", text({true, tools, off}), text({false, tools, off}));
    };
    const auto by_tools = [&](bool off) {
      return go_choice("$.Tools", by_system(true, off), by_system(false, off));
    };
    return go_choice("and $.IsThinkSet (not $.Think)", by_tools(true), by_tools(false));
  }

  // Whatever stands between the last part and `after`. A part that no probe had before it counts as the
  // first that one had.
  std::string joint(Part after) const {
    std::optional<std::string> choice;
    for (const Part before : {Part::kUser, Part::kText, Part::kStart, Part::kReasoning, Part::kName,
                              Part::kArguments, Part::kResult}) {
      const bool earlier = knows(before, after, false), current = knows(before, after, true);
      if (!earlier && !current) continue;
      const std::string text =
          go_choice("$current", variants({before, after, current}), variants({before, after, !earlier}));
      choice =
          go_choice(fmt::format("eq $before \"{}\"", kPartNames.at(before)), text, choice.value_or(text));
    }
    return choice.value_or("");
  }

  static std::string content(Part part, std::string_view code) {
    return (code.empty() ? "" : action(code)) + action(fmt::format("$before = \"{}\"", kPartNames.at(part)));
  }

  std::string part(Part which, std::string_view code) const {
    return joint(which) + content(which, code) + "\n{{- \"\" }}";
  }

  std::string result() const {
    const bool quoted = joints_.tools.value().quotes_results;
    return part(Part::kResult, quoted ? R"(template "value" (json $m.Content))" : "$m.Content") +
           "{{ $id = $m.ToolCallID }}";
  }

  std::string answer() const {
    const auto reasoning = [&](bool current) {
      if (!knows(Part::kUser, Part::kReasoning, current)) return std::string();
      return go_choice("$m.Thinking", part(Part::kReasoning, "$m.Thinking"));
    };
    const std::string start = go_choice("$current", reasoning(true), reasoning(false));
    const std::string text = part(Part::kText, "$m.Content");
    if (!joints_.tools) return start + text;
    const bool beside_calls = knows(Part::kText, Part::kName, true);
    return start + go_choice(beside_calls ? "or $m.Content (not $m.ToolCalls)" : "not $m.ToolCalls", text) +
           "{{ range $call := $m.ToolCalls }}" + part(Part::kName, "$call.Function.Name") +
           part(Part::kArguments, R"(template "arguments" $call.Function.Arguments)") +
           "{{ $id = $call.ID }}{{ $name = $call.Function.Name }}{{ end }}";
  }

  const Joints& joints_;
};

}  // namespace

std::string go_template(const Joints& joints) { return GoTemplateWriter(joints).write(); }

}  // namespace temper
