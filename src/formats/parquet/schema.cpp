#include "formats/parquet/schema.h"

#include <optional>
#include <set>

#include "base/quote.h"
#include "base/utf8.h"

namespace temper::parquet {
namespace {

// Each function that returns a node consumes that node's fields, and returns nothing if none of its columns
// can be read.
class Resolver {
 public:
  explicit Resolver(std::span<const Field> fields) : fields_(fields) {}

  Schema resolve() {
    std::optional<Node> row = structure(take(), {});
    if (!fields_.empty()) fail("damaged: {} of the schema's fields belong to nothing", fields_.size());
    if (row) schema_.row = std::move(*row);
    return std::move(schema_);
  }

 private:
  struct Place {
    std::string path;
    Levels levels;
    int depth = 0;
    bool wanted = true;
  };

  const Field& upcoming() const {
    if (fields_.empty()) fail("damaged: the schema has fewer fields than it states");
    return fields_.front();
  }

  const Field& take() {
    const Field& field = upcoming();
    fields_ = fields_.subspan(1);
    return field;
  }

  // Goes down into a field. The groups that only spell a list or map stay out of the path.
  static Place enter(const Field& field, Place place, bool named) {
    if (++place.depth > kMaxSchemaDepth)
      fail("the schema is nested more than {} levels deep", kMaxSchemaDepth);
    if (field.repetition < Repetition::kRequired || field.repetition > Repetition::kRepeated) {
      fail("damaged: {} is not required, optional or repeated", quote(field.name));
    }
    if (!utf8::is_valid(field.name)) fail("damaged: the name {} is not UTF-8", quote(field.name));
    if (named && place.path.size() < 200)
      place.path += (place.path.empty() ? "" : ".") + escape_controls(shorten(field.name), U"\n\t");
    place.levels.definition += field.repetition != Repetition::kRequired ? 1 : 0;
    place.levels.repetition += field.repetition == Repetition::kRepeated ? 1 : 0;
    return place;
  }

  // The next field, whatever its repetition.
  std::optional<Node> member(const Place& parent, bool named) {
    const Field& field = take();
    const Place place = enter(field, parent, named);
    std::optional<Node> node = content(field, place);
    if (field.repetition == Repetition::kRepeated) node = list_of(std::move(node), place);
    if (node) {
      node->name = field.name;
      node->nullable = field.repetition == Repetition::kOptional;
    }
    return node;
  }

  // One occurrence of a field that has been entered.
  std::optional<Node> content(const Field& field, const Place& place) {
    if (field.physical != Physical::kGroup) return leaf(field, place);
    if (field.meaning == Meaning::kList || field.meaning == Meaning::kMap) return collection(field, place);
    Place inside = place;
    inside.wanted = place.wanted && field.meaning == Meaning::kNone;  // not a variant, say
    return structure(field, inside);
  }

  std::optional<Node> leaf(const Field& field, const Place& place) {
    const size_t chunk = schema_.chunks++, index = schema_.columns.size();
    if (!place.wanted || !has_json_form(field)) {
      schema_.left_out.push_back(place.path);
      return std::nullopt;
    }
    schema_.columns.push_back({field, place.path, chunk, place.levels});
    return Node{.definition = place.levels.definition, .begin = index, .end = index + 1};
  }

  std::optional<Node> structure(const Field& field, const Place& place) {
    Node node{
        .kind = Node::Kind::kStruct, .definition = place.levels.definition, .begin = schema_.columns.size()};
    std::set<std::string_view> names;
    for (int64_t i = 0; i < field.children; ++i) {
      std::optional<Node> child = member(place, true);
      if (!child) continue;
      if (!names.insert(child->name).second) fail("two columns are named {}", quote(child->name));
      node.children.push_back(std::move(*child));
    }
    node.end = schema_.columns.size();
    return node.children.empty() ? std::nullopt : std::optional(std::move(node));
  }

  // `place` is inside the repeated field.
  static std::optional<Node> list_of(std::optional<Node> element, const Place& place) {
    if (!element) return std::nullopt;
    Node node{.kind = Node::Kind::kList,
              .definition = place.levels.definition - 1,
              .repetition = place.levels.repetition,
              .begin = element->begin,
              .end = element->end};
    node.children.push_back(std::move(*element));
    return node;
  }

  // A group marked as a list or map, which holds one repeated field.
  std::optional<Node> collection(const Field& outer, const Place& parent) {
    if (outer.children != 1 || upcoming().repetition != Repetition::kRepeated) {
      fail("damaged: the list or map \"{}\" must hold one repeated field", parent.path);
    }
    const Field& repeated = take();
    const Place place = enter(repeated, parent, false);
    if (outer.meaning == Meaning::kMap) return map(repeated, place);
    // The format's rules for older files, where the repeated field is itself the element.
    const bool is_element = repeated.children != 1 || upcoming().repetition == Repetition::kRepeated ||
                            repeated.name == "array" || repeated.name == std::string(outer.name) + "_tuple";
    return list_of(is_element ? content(repeated, place) : member(place, false), place);
  }

  std::optional<Node> map(const Field& pair, Place place) {
    if (pair.children == 1) return list_of(member(place, false), place);  // keys alone: a set
    if (pair.children != 2) fail("damaged: the map \"{}\" must hold keys and values", place.path);
    std::optional<Node> node = list_of(member(place, true), place);
    place.wanted = place.wanted && node;
    std::optional<Node> value = member(place, true);
    if (!node) return std::nullopt;
    if (!value) {  // the keys go with their values
      for (size_t i = node->begin; i < node->end; ++i) schema_.left_out.push_back(schema_.columns[i].path);
      schema_.columns.resize(node->begin);
      return std::nullopt;
    }
    node->kind = Node::Kind::kMap;
    node->end = value->end;
    node->children.push_back(std::move(*value));
    return node;
  }

  std::span<const Field> fields_;  // those not yet passed
  Schema schema_;
};

}  // namespace

Schema resolve_schema(std::span<const Field> fields) { return Resolver(fields).resolve(); }

}  // namespace temper::parquet
