#include "text/chat/template_kwargs.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "base/error.h"
#include "base/quote.h"
#include "text/chat/text_options.h"
#include "text/chat/thinking.h"

namespace temper {
namespace {

constexpr std::array<std::string_view, 7> kOwnVariables{
    "messages", "tools", "add_generation_prompt", "bos_token", "eos_token", "unk_token", "pad_token"};

bool is_variable_name(std::string_view name) {
  return !name.empty() && std::isdigit(static_cast<unsigned char>(name[0])) == 0 &&
         std::ranges::all_of(name, [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; });
}

}  // namespace

Json checked_template_kwargs(const Json& kwargs) {
  Json checked = Json::object();
  if (kwargs.is_null()) return checked;
  if (!kwargs.is_object()) fail("expected an object, found {}", kwargs.type_name());
  if (kwargs.size() > kMaxTemplateKwargs)
    fail("expected at most {} keys, found {}", kMaxTemplateKwargs, kwargs.size());
  for (const auto& [name, value] : kwargs.get_ref<const Json::object_t&>()) {
    if (value.is_null()) continue;
    if (!is_variable_name(name)) fail("the key {} is not a variable's name", quote(name));
    if (std::ranges::count(kOwnVariables, name) > 0)
      fail("{} comes from the conversation or the tokenizer, and cannot be set here", quote(name));
    if (name == kEnableThinking && !value.is_boolean())
      fail("\"{}\": expected true or false, found {}", name, shorten(to_text(value)));
    checked[name] = value;
  }
  return checked;
}

Json template_kwargs_over(std::string_view defaults, std::string_view kwargs) {
  Json merged = Json::object();
  for (const std::string_view text : {defaults, kwargs}) {
    if (!text.empty()) merged.update(parse_json(text, "chat_template_kwargs"));
  }
  return checked_template_kwargs(merged);
}

std::string template_kwargs_argument(const std::string& text) try {
  const Json kwargs = parse_json(text, "the value");
  if (kwargs.is_null()) fail("expected an object, found null");
  checked_template_kwargs(kwargs);
  return to_text(kwargs);
} catch (const Error& error) {
  throw UsageError(error.what());
}

}  // namespace temper
