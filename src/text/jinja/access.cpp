// Attributes, items and slices.
#include "text/jinja/builtins.h"

namespace temper::jinja {
namespace {

struct Slice {
  int64_t start, step, count;
};

Slice resolve_slice(int64_t size, const Value& start, const Value& stop, const Value& step_value) {
  const int64_t step =
      step_value.is<None>() ? 1 : std::clamp(expect_integer(step_value), -size - 1, size + 1);
  if (step == 0) fail("the step of a slice cannot be zero");
  const int64_t low = step > 0 ? 0 : -1;
  const int64_t high = low + size;
  const auto bound = [&](const Value& value, int64_t fallback) {
    if (value.is<None>()) return fallback;
    const int64_t index = expect_integer(value);
    return std::clamp(index < 0 ? index + size : index, low, high);
  };
  const int64_t first = bound(start, step > 0 ? low : high);
  const int64_t last = bound(stop, step > 0 ? high : low);
  const int64_t distance = std::max<int64_t>(step > 0 ? last - first : first - last, 0);
  return {first, step, ceil_div(distance, std::abs(step))};
}

Str substring(const Str& text, size_t first_char, size_t count) {
  const Str rest = text.sub(offset_of_char(text.text, first_char));
  return rest.sub(0, offset_of_char(rest.text, count));
}

bool has_indices(const Value& value) {
  return value.is<Str>() || (value.is<List>() && !value.as<List>().is_view());
}

const Value* find_entry(Arena& arena, const Value& object, const Value& key) {
  if (const auto* dict = object.get<Dict>()) return dict->find(arena, key);
  return object.is<Namespace*>() ? object.as<Namespace*>()->attributes.find(arena, key) : nullptr;
}

}  // namespace

// As in Jinja, `a.items` prefers a method and `a["items"]` an entry, and each falls back on the other.
Value get_attribute(Arena& arena, const Value& object, const Str& name) {
  if (object.is<Undefined>()) fail("cannot read '{}' of {}", name.text, describe(object));
  if (const std::optional<Value> method = find_method(arena, object, name.text)) return *method;
  const Value* entry = find_entry(arena, object, name);
  return entry ? *entry : Undefined{name.text};
}

Value get_item(Arena& arena, const Value& object, const Value& key) {
  if (const Value* entry = find_entry(arena, object, key)) return *entry;
  if (const auto* name = key.get<Str>()) return get_attribute(arena, object, *name);
  if (object.is<Undefined>()) fail("cannot index {}", describe(object));
  if (!key.is_integer() || !has_indices(object)) return Undefined{};
  const auto size = static_cast<int64_t>(length_of(arena, object));
  int64_t index = expect_integer(key);
  if (index < -size || index >= size) return Undefined{};
  if (index < 0) index += size;
  return object.is<Str>() ? substring(object.as<Str>(), index, 1) : object.as<List>()[index];
}

Value get_slice(Arena& arena, const Value& object, const Value& start, const Value& stop, const Value& step) {
  if (!has_indices(object)) fail("cannot slice {}", describe(object));
  const Slice slice = resolve_slice(static_cast<int64_t>(length_of(arena, object)), start, stop, step);
  const Str* text = object.get<Str>();
  if (text && slice.step == 1) return substring(*text, slice.start, slice.count);
  const List items = items_of(arena, object);
  if (text) {
    Writer out(arena);
    for (int64_t i = 0; i < slice.count; ++i) out.add(items[slice.start + i * slice.step].as<Str>());
    return out.str(text->markup);
  }
  List result(arena, slice.count);
  for (int64_t i = 0; i < slice.count; ++i) result.push(arena, items[slice.start + i * slice.step]);
  return result.as(object.as<List>().type());
}

}  // namespace temper::jinja
