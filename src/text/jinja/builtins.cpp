// Argument matching and the global functions.
#include "text/jinja/builtins.h"

#include <ctime>

#include "base/files.h"
#include "text/jinja/template.h"

namespace temper::jinja {
namespace {

Dict make_dict(const Call& call) {
  Arena& arena = call.arena;
  if (call.positional.size() > 1) fail("'{}' takes at most one argument without a name", call.name);
  Dict dict;
  for (const Value& source : call.positional) {
    if (source.is<Undefined>()) fail_expected("a dict or pairs", source);
    const Dict* other = source.get<Dict>();
    for (const Value& entry : other ? other->view(arena, List::Type::kItems) : items_of(arena, source)) {
      const List pair = items_of(arena, entry);
      if (pair.size() != 2) fail("expected a key and a value, found {} items", pair.size());
      dict.set(arena, pair[0], pair[1]);
    }
  }
  for (size_t i = 0; i < call.keywords.size(); ++i)
    dict.set(arena, call.keywords.key(i), call.keywords.value(i));
  return dict;
}

Value make_namespace(const Call& call) {
  const Dict attributes = make_dict(call);
  for (size_t i = 0; i < attributes.size(); ++i) check_namespace_name(expect_string(attributes.key(i)).text);
  return call.arena.make(Namespace{attributes});
}

Value make_range(const Call& call) {
  const auto [first, second, third] = call.bind({"start", "stop", "step"}, 1);
  const int64_t stop = expect_integer(second ? *second : *first);
  const int64_t step = third ? expect_integer(*third) : 1;
  if (step == 0) fail("the step of a range cannot be zero");
  List range;
  for (int64_t i = second ? expect_integer(*first) : 0; step > 0 ? i < stop : i > stop;) {
    if (range.size() == kMaxRangeItems) fail("a range has more than {} items", kMaxRangeItems);
    range.push(call.arena, i);
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return range.as(List::Type::kRange);
}

Value raise_exception(const Call& call) {
  fail("{}", to_str(call.arena, *call.bind({"message"}, 1)[0]).text);
}

Value strftime_now(const Call& call) {
  const Str& format = expect_string(*call.bind({"format"}, 1)[0]);
  std::array<char, 1024> text{};
  call.arena.step(text.size() + format.size());
  bool from_data = false;
  for (size_t i = 0; i < format.size(); ++i) from_data = from_data || format.is_data(i);
  for (size_t at = 0; (at = format.text.find('%', at)) != kNotFound; at += 2) {
    const std::string_view field = format.text.substr(at, 2);  // Python treats these apart from C
    if (field == "%f" || field == "%z" || field == "%Z" || field == "%:") {
      fail("the time format '{}' is not supported", field);
    }
  }
  const std::time_t now = template_time();
  std::tm local{};
  localtime_r(&now, &local);
  // The leading space tells an empty result from one that does not fit.
  const size_t size =
      std::strftime(text.data(), text.size(), (" " + std::string(format.text)).c_str(), &local);
  if (size == 0) fail("a formatted time is longer than {} bytes", text.size() - 2);
  return Writer(call.arena).add({text.data() + 1, size - 1}, from_data).str();
}

constexpr NamedBuiltin kGlobals[] = {
    {"dict", [](const Call& call) -> Value { return make_dict(call); }},
    {"namespace", make_namespace},
    {"range", make_range},
    {"raise_exception", raise_exception},
    {"strftime_now", strftime_now},
    {"cycler", nullptr},
    {"joiner", nullptr},
    {"lipsum", nullptr},
};

}  // namespace

std::time_t template_time() {
  static const std::time_t first_call = std::time(nullptr);
  const std::optional<std::string> fixed = environment("SOURCE_DATE_EPOCH");
  if (!fixed) return first_call;
  if (fixed->size() > 11 || fixed->find_first_not_of("0123456789") != kNotFound)
    fail("SOURCE_DATE_EPOCH: expected seconds since 1970, found '{}'", *fixed);
  return std::stoll(*fixed);
}

void Call::bind_into(std::span<const std::string_view> parameters, std::span<const Value*> values,
                     size_t required) const {
  if (positional.size() > parameters.size()) {
    fail("'{}' takes at most {} arguments, found {}", name, parameters.size(), positional.size());
  }
  for (size_t i = 0; i < positional.size(); ++i) values[i] = &positional[i];
  for (size_t i = 0; i < keywords.size(); ++i) {
    const std::string_view keyword = keywords.key(i).as<Str>().text;
    const size_t at = std::ranges::find(parameters, keyword) - parameters.begin();
    if (at == parameters.size()) fail("'{}' takes no argument '{}'", name, keyword);
    if (values[at]) fail("'{}' got the argument '{}' twice", name, keyword);
    arena.step(at);
    values[at] = &keywords.value(i);
  }
  for (size_t i = 0; i < required; ++i) {
    if (!values[i]) fail("'{}' needs the argument '{}'", name, parameters[i]);
  }
}

void check_namespace_name(std::string_view name) {
  if (name.starts_with('_')) fail("a namespace cannot hold '{}', which starts with an underscore", name);
}

Builtin find_builtin(std::span<const NamedBuiltin> table, std::string_view name) {
  for (const NamedBuiltin& entry : table) {
    if (entry.name == name) return entry.run;
  }
  return nullptr;
}

Value find_global(std::string_view name) {
  for (const NamedBuiltin& entry : kGlobals) {
    if (entry.name == name) return Function{entry.name, entry.run};
  }
  return Undefined{name};
}

}  // namespace temper::jinja
