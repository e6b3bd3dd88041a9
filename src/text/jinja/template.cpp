#include "text/jinja/template.h"

#include <limits>

#include "base/json.h"
#include "text/jinja/evaluator.h"

namespace temper::jinja {
namespace {

// Strings are not copied: the value points into `json`.
Value from_json(Arena& arena, const Json& json, bool from_data) {
  const Arena::Level level(arena);
  if (json.is_string()) return Str{.text = json.get_ref<const std::string&>(), .from_data = from_data};
  if (json.is_object()) {
    Dict dict(arena, json.size());
    for (const auto& [key, value] : json.get_ref<const Json::object_t&>()) {
      dict.add(arena, Str{.text = key, .from_data = from_data}, from_json(arena, value, from_data));
    }
    return dict;
  }
  if (json.is_array()) {
    List list(arena, json.size());
    for (const Json& item : json) list.push(arena, from_json(arena, item, from_data));
    return list;
  }
  if (json.is_null()) return None{};
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_float()) return json.get<double>();
  if (json.is_number_unsigned() && json.get<uint64_t>() > std::numeric_limits<int64_t>::max()) {
    fail("the integer {} is larger than templates support", json.get<uint64_t>());
  }
  return json.get<int64_t>();
}

void add_inputs(Arena& arena, const Json& object, bool from_data, Dict& inputs) {
  if (object.is_null()) return;  // what `{}` constructs
  if (!object.is_object()) fail("expected an object of variables, found {}", object.type_name());
  for (const auto& [name, value] : object.get_ref<const Json::object_t&>()) {
    inputs.set(arena, Str{name}, from_json(arena, value, from_data));
  }
}

std::vector<Range> data_ranges_of(const Str& text) {
  if (text.empty()) return {};
  if (!text.buffer) return text.from_data ? std::vector<Range>{{0, text.size()}} : std::vector<Range>{};
  const std::string_view marks(text.marks(), text.size());
  std::vector<Range> ranges;
  for (size_t begin = 0; (begin = marks.find('\1', begin)) != kNotFound; begin = ranges.back().end) {
    ranges.push_back({begin, std::min(marks.find('\0', begin), marks.size())});
  }
  return ranges;
}

Rendered rendered_of(const Str& text) { return {std::string(text.text), data_ranges_of(text)}; }

Dict inputs_of(const Program& program, Arena& arena, const Json& variables, const Json& data) {
  Dict inputs(arena, variables.size() + data.size());
  try {
    add_inputs(arena, variables, false, inputs);
    add_inputs(arena, data, true, inputs);
  } catch (const Error& error) {
    fail_at(program.name, 1, error.what());
  }
  return inputs;
}

}  // namespace

Template::Template(std::string_view source, std::string name) {
  auto program = std::make_shared<Program>();
  program->name = std::move(name);
  program->tokens = tokenize(source, program->name);
  parse(*program);
  resolve_variables(*program);
  program_ = std::move(program);
}

Rendered Template::render(const Json& variables, const Json& data) const {
  Arena arena;
  const Dict inputs = inputs_of(*program_, arena, variables, data);
  Evaluator evaluator(arena, inputs);
  Writer out(arena);
  try {
    evaluator.run_branch(program_->root, nullptr, out);
  } catch (const Error& error) {
    fail_at(program_->name, evaluator.line(), error.what());
  }
  return rendered_of(out.str());
}

RenderedPrefixes Template::render_prefixes(const Json& variables, const Json& data, std::string_view list,
                                           std::span<const size_t> lengths) const {
  Arena arena;
  const Dict inputs = inputs_of(*program_, arena, variables, data);
  Value* items = inputs.find(arena, Str{list});
  TEMPER_ASSERT(items && items->is<List>() &&
                (lengths.empty() || lengths.back() <= items->as<List>().size()));
  *items = items->as<List>().opened(0);
  PrefixRun run{lengths};
  Writer out(arena);
  try {
    Evaluator(arena, inputs, &run).run_branch(program_->root, nullptr, out);
  } catch (const PrefixRun::Finished&) {  // NOLINT(bugprone-empty-catch)
  } catch (const Error&) {                // NOLINT(bugprone-empty-catch)
    // The prefixes without a fork are rendered one by one, which reports the error.
  }
  RenderedPrefixes result{std::string(out.str().text), {}};
  result.prefixes.resize(lengths.size());
  for (size_t i = 0; i < run.forks.size(); ++i) {
    if (run.forks[i]) result.prefixes[i] = {run.forks[i]->shared, rendered_of(run.forks[i]->rest)};
  }
  return result;
}

bool Template::reads(std::string_view variable) const {
  for (const Frame& frame : program_->frames) {
    for (const Frame::Slot& slot : frame.slots) {
      if (slot.name == variable && slot.start == Frame::Start::kInput) return true;
    }
  }
  return false;
}

}  // namespace temper::jinja
