#include "text/jinja/value.h"

#include <array>

namespace temper::jinja {
namespace {

// Exact, where converting the integer to a double would round it.
std::partial_ordering compare_mixed(int64_t a, double b) {
  const auto rounded = static_cast<double>(a);
  if (rounded != b) return rounded <=> b;
  return b >= 0x1p63 ? std::partial_ordering::less : a <=> static_cast<int64_t>(b);
}

std::partial_ordering compare_numbers(const Value& a, const Value& b) {
  if (a.is_integer() && b.is_integer()) return expect_integer(a) <=> expect_integer(b);
  if (a.is_integer()) return compare_mixed(expect_integer(a), b.as<double>());
  if (b.is_integer()) return 0 <=> compare_mixed(expect_integer(b), a.as<double>());
  return a.as<double>() <=> b.as<double>();
}

bool equal_lists(Arena& arena, const List& a, const List& b) {
  if (a.type() != b.type() || a.size() != b.size()) return false;
  if (a.is_view()) fail("comparing views of dicts is not supported");
  return std::equal(a.begin(), a.end(), b.begin(),
                    [&](const Value& x, const Value& y) { return equal(arena, x, y); });
}

bool equal_dicts(Arena& arena, const Dict& a, const Dict& b) {
  if (a.size() != b.size()) return false;
  for (size_t i = 0; i < a.size(); ++i) {
    const Value* other = b.find(arena, a.key(i));
    if (!other || !equal(arena, a.value(i), *other)) return false;
  }
  return true;
}

List drain(Arena& arena, Generator& generator) {
  if (generator.abandoned) fail("reading a generator again after a break is not supported");
  arena.will_change(generator);
  List rest(arena, generator.items.size() - generator.next);
  while (generator.next < generator.items.size()) rest.push(arena, generator.items[generator.next++]);
  return rest;
}

}  // namespace

List::List(Arena& arena, size_t capacity) {
  capacity = std::min(capacity, kMaxListItems);
  if (capacity > 0) store_ = arena.make(Store{arena.allocate<Value>(capacity), 0, capacity});
}

void List::push(Arena& arena, const Value& item) {
  if (!store_ || size_ != store_->used || size_ == store_->capacity) {
    if (size_ == kMaxListItems) fail("a list has more than {} items", kMaxListItems);
    const List larger(arena, 2 * size_ + 2);
    std::uninitialized_copy(begin(), end(), larger.begin());
    store_ = larger.store_;
  }
  new (end()) Value(item);
  store_->used = ++size_;
}

Value* Dict::find(Arena& arena, const Value& key) const {
  for (size_t i = 0; i < entries_.size(); i += 2) {
    if (equal(arena, entries_[i], key)) return &entries_[i + 1];
  }
  return nullptr;
}

void Dict::add(Arena& arena, const Value& new_key, const Value& value) {
  entries_.push(arena, new_key);
  entries_.push(arena, value);
}

void Dict::set(Arena& arena, const Value& key, const Value& value) {
  expect_hashable(key);
  if (Value* existing = find(arena, key)) {
    arena.will_change(*existing);
    *existing = value;
  } else {
    add(arena, key, value);
  }
}

List Dict::view(Arena& arena, List::Type type) const {
  List result(arena, size());
  for (size_t i = 0; i < size(); ++i) {
    if (type == List::Type::kItems) {
      result.push(arena, make_tuple(arena, {key(i), value(i)}));
    } else {
      result.push(arena, type == List::Type::kKeys ? key(i) : value(i));
    }
  }
  return result.as(type);
}

List make_tuple(Arena& arena, std::initializer_list<Value> items) {
  List tuple(arena, items.size());
  for (const Value& item : items) tuple.push(arena, item);
  return tuple.as(List::Type::kTuple);
}

std::string describe(const Value& value) {
  if (const auto* undefined = value.get<Undefined>(); undefined && !undefined->name.empty()) {
    if (undefined->forbidden)
      return fmt::format("'{}', which templates may not use to change a value", undefined->name);
    return fmt::format("the undefined '{}'", undefined->name);
  }
  if (const auto* function = value.get<Function>()) return fmt::format("the function '{}'", function->name);
  if (const auto* list = value.get<List>()) {
    constexpr std::array kTypes = {"a list",        "a tuple",         "a range",
                                   "a dict's keys", "a dict's values", "a dict's items"};
    return kTypes.at(static_cast<size_t>(list->type()));
  }
  constexpr std::array kNames = {"an undefined value",
                                 "none",
                                 "a boolean",
                                 "an integer",
                                 "a float",
                                 "a string",
                                 "a list",
                                 "a dict",
                                 "a namespace",
                                 "a generator",
                                 "a loop",
                                 "a macro"};
  return kNames.at(value.index());
}

void fail_expected(std::string_view wanted, const Value& found) {
  fail("expected {}, found {}", wanted, describe(found));
}

const Str& expect_string(const Value& value) {
  if (!value.is<Str>()) fail_expected("a string", value);
  return value.as<Str>();
}

int64_t expect_integer(const Value& value) {
  if (!value.is_integer()) fail_expected("an integer", value);
  return value.is<bool>() ? int64_t{value.as<bool>()} : value.as<int64_t>();
}

double expect_number(const Value& value) {
  if (!value.is_number()) fail_expected("a number", value);
  return value.is<double>() ? value.as<double>() : static_cast<double>(expect_integer(value));
}

void expect_hashable(const Value& value) {
  if (value.is<Dict>() || (value.is<List>() && value.as<List>().type() == List::Type::kList)) {
    fail("{} cannot be a key", describe(value));
  }
}

bool is_true(const Value& value) {
  if (const auto* flag = value.get<bool>()) return *flag;
  if (const auto* text = value.get<Str>()) return !text->empty();
  if (const auto* list = value.get<List>()) return !list->empty();
  if (const auto* dict = value.get<Dict>()) return dict->size() > 0;
  if (value.is_number()) return expect_number(value) != 0;
  return !value.is<Undefined>() && !value.is<None>();
}

bool equal(Arena& arena, const Value& a, const Value& b) {
  if (a.is<Str>() && b.is<Str>()) {
    arena.scan(a.as<Str>().size() == b.as<Str>().size() ? a.as<Str>().size() : 0);
    return a.as<Str>().text == b.as<Str>().text;
  }
  const Arena::Level level(arena);
  if (a.is_number() && b.is_number()) return std::is_eq(compare_numbers(a, b));
  if (a.index() != b.index()) return false;
  if (a.is<Undefined>() || a.is<None>()) return true;
  if (a.is<List>()) return equal_lists(arena, a.as<List>(), b.as<List>());
  if (a.is<Dict>()) return equal_dicts(arena, a.as<Dict>(), b.as<Dict>());
  if (a.is<Namespace*>()) return a.as<Namespace*>() == b.as<Namespace*>();
  fail("comparing {} with {} is not supported", describe(a), describe(b));
}

std::partial_ordering compare(Arena& arena, const Value& a, const Value& b) {
  const Arena::Level level(arena);
  if (a.is_number() && b.is_number()) return compare_numbers(a, b);
  if (a.is<Str>() && b.is<Str>()) {  // UTF-8 sorts as its code points do
    arena.scan(std::min(a.as<Str>().size(), b.as<Str>().size()));
    return a.as<Str>().text.compare(b.as<Str>().text) <=> 0;
  }
  const List* x = a.get<List>();
  const List* y = b.get<List>();
  if (!x || !y || x->type() != y->type() || !x->is_list_or_tuple()) {
    fail("cannot order {} and {}", describe(a), describe(b));
  }
  for (size_t i = 0; i < std::min(x->size(), y->size()); ++i) {
    if (!equal(arena, (*x)[i], (*y)[i])) return compare(arena, (*x)[i], (*y)[i]);
  }
  return x->size() <=> y->size();
}

bool contains(Arena& arena, const Value& container, const Value& item) {
  if (const auto* text = container.get<Str>()) {
    return find_first(arena, text->text, expect_string(item).text) != kNotFound;
  }
  if (const auto* dict = container.get<Dict>()) {
    expect_hashable(item);
    return dict->find(arena, item) != nullptr;
  }
  const List items = items_of(arena, container);
  const Value* found =
      std::ranges::find_if(items, [&](const Value& other) { return equal(arena, other, item); });
  if (found == items.end()) return false;
  if (container.is<Generator*>()) container.as<Generator*>()->next -= items.end() - found - 1;
  return true;
}

size_t length_of(Arena& arena, const Value& value) {
  if (const auto* text = value.get<Str>()) {
    arena.scan(text->size());
    return count_chars(text->text);
  }
  if (const auto* list = value.get<List>()) return list->size();
  if (const auto* dict = value.get<Dict>()) return dict->size();
  if (!value.is<Undefined>()) fail_expected("something with a length", value);
  return 0;
}

List items_of(Arena& arena, const Value& value) {
  if (const auto* list = value.get<List>()) return list->as(List::Type::kList);
  if (const auto* dict = value.get<Dict>()) return dict->view(arena, List::Type::kKeys).as(List::Type::kList);
  if (value.is<Generator*>()) return drain(arena, *value.as<Generator*>());
  if (value.is<Undefined>()) return {};
  if (!value.is<Str>()) fail_expected("something to loop over", value);
  Str rest = value.as<Str>();
  rest.markup = false;
  List chars(arena, length_of(arena, value));
  while (!rest.empty()) {
    const size_t size = char_at(rest.text, 0).size;
    chars.push(arena, rest.sub(0, size));
    rest = rest.sub(size);
  }
  return chars;
}

}  // namespace temper::jinja
