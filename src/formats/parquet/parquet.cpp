#include "formats/parquet/parquet.h"

#include <fmt/ranges.h>
#include <sys/mman.h>

#include <algorithm>
#include <deque>
#include <map>
#include <span>

#include "base/json.h"
#include "base/log.h"
#include "formats/parquet/column.h"

namespace temper {
namespace parquet {
namespace {

using RowVisitor = std::function<void(Json row, int64_t number)>;
using PathVisitor = std::function<void(std::string_view path)>;

// Puts one row group's columns back together. The first column under a node decides whether the node is null
// or empty, and how long a list is; every other column must agree.
class RowAssembler {
 public:
  RowAssembler(const Schema& schema, const RowGroup& group, std::string_view file, PageAccount& account)
      : schema_(schema) {
    for (const Column& column : schema.columns) {
      readers_.emplace_back(group.chunks[column.chunk], column, file, account);
    }
  }

  Json next(int64_t number, bool is_last) {
    try {
      row_bytes_ = 0;
      Json row = read(schema_.row, 0);
      for (size_t i = 0; is_last && i < readers_.size(); ++i) {
        if (!reader(i).finished()) fail("damaged: the column goes on after its row group ends");
      }
      return row;
    } catch (const Error& error) {
      fail("row {}, column \"{}\": {}", number, schema_.columns[current_].path, error.what());
    }
  }

 private:
  static constexpr int64_t kBytesPerValue = 64;    // about what a Json and its key take, besides their text
  static constexpr int64_t kParsedJsonRatio = 16;  // the most memory for a byte of JSON text, roughly

  ColumnReader& reader(size_t column) { return readers_[current_ = column]; }

  // A few bytes of runs or dictionary indices can stand for a row of any size.
  void charge(size_t bytes) {
    row_bytes_ += static_cast<int64_t>(bytes);
    if (row_bytes_ > kMaxRowBytes)
      fail("the row takes more than the limit of {}", format_bytes(kMaxRowBytes));
  }

  // `repetition` is the level that the node's first entry has, in each of its columns.
  Json read(const Node& node, int repetition) {
    charge(kBytesPerValue);
    if (node.nullable && pass_if_at(node, {repetition, node.definition - 1})) return nullptr;
    if (node.kind == Node::Kind::kValue) return read_value(node, repetition);
    if (node.kind == Node::Kind::kStruct) return read_struct(node, repetition);
    if (node.kind == Node::Kind::kMap) return read_map(node, repetition);
    Json list = Json::array();
    for_each_member(node, repetition, [&](int level) { list.push_back(read(node.children[0], level)); });
    return list;
  }

  // A null or an empty list is one entry in each column beneath it.
  bool pass_if_at(const Node& node, Levels levels) {
    if (reader(node.begin).peek().definition != levels.definition) return false;
    charge(node.end - node.begin);
    for (size_t i = node.begin; i < node.end; ++i) reader(i).take(levels);
    return true;
  }

  template <class Visit>
  void for_each_member(const Node& node, int repetition, Visit visit) {
    if (pass_if_at(node, {repetition, node.definition})) return;
    visit(repetition);
    while (!reader(node.begin).finished() && reader(node.begin).peek().repetition == node.repetition) {
      visit(node.repetition);
    }
  }

  Json read_value(const Node& node, int repetition) {
    const Field& field = schema_.columns[node.begin].field;
    const std::string_view bytes = reader(node.begin).take({repetition, node.definition});
    charge(bytes.size() * (field.meaning == Meaning::kJson ? kParsedJsonRatio : 1));
    return json_form(bytes, field);
  }

  // Objects are filled as the vectors that they are: inserting by key takes quadratic time.
  Json read_struct(const Node& node, int repetition) {
    Json::object_t object;
    object.reserve(node.children.size());
    for (const Node& child : node.children) {
      charge(child.name.size());
      object.emplace_back(child.name, read(child, repetition));
    }
    return object;
  }

  // A key that is not a string becomes its JSON text. Of equal keys the last wins, as the format says.
  Json read_map(const Node& node, int repetition) {
    std::map<std::string, size_t> places;
    std::vector<Json> values;
    for_each_member(node, repetition, [&](int level) {
      const Json key = read(node.children[0], level);
      if (key.is_structured()) fail("a map whose keys are lists or structs is not supported");
      const std::string text = key.is_string() ? key.get<std::string>() : to_text(key);
      charge(text.size() + kBytesPerValue);
      const size_t place = places.emplace(text, values.size()).first->second;
      values.resize(places.size());
      values[place] = read(node.children[1], level);
    });
    std::vector<std::string_view> keys(values.size());
    for (const auto& [key, place] : places) keys[place] = key;
    Json::object_t object;
    object.reserve(keys.size());
    for (size_t i = 0; i < keys.size(); ++i) object.emplace_back(keys[i], std::move(values[i]));
    return object;
  }

  const Schema& schema_;
  std::deque<ColumnReader> readers_;
  size_t current_ = 0;  // the column to name in an error
  int64_t row_bytes_ = 0;
};

std::string list_of_paths(const std::vector<std::string>& paths) {
  constexpr size_t kShown = 8;
  const auto shown = std::span(paths).first(std::min(paths.size(), kShown));
  const std::string text = fmt::format("\"{}\"", fmt::join(shown, "\", \""));
  return paths.size() > kShown ? fmt::format("{} and {} more", text, paths.size() - kShown) : text;
}

// Whatever the footer shows to be wrong is refused before the first row.
void check_footer(const Footer& footer, const Schema& schema, std::string_view file) {
  if (schema.columns.empty() && schema.chunks > 0) {
    fail("expected columns of text or numbers, found only bytes or the like: {}",
         list_of_paths(schema.left_out));
  }
  // Some writers leave the file's count at 0, and other readers go by the row groups.
  const bool has_count = footer.rows() > 0;
  int64_t rows = 0;
  footer.for_each_row_group([&](const RowGroup& group) {
    if (group.rows == 0) return;
    if (schema.columns.empty()) fail("has rows but no columns");
    if (has_count && group.rows > footer.rows() - rows)
      fail("damaged: the row groups have more than the file's {} rows", footer.rows());
    if (has_count) rows += group.rows;
    if (group.chunks.size() != schema.chunks) {
      fail("damaged: a row group has {} columns, and the schema {}", group.chunks.size(), schema.chunks);
    }
    for (const Column& column : schema.columns) {
      naming(fmt::format("column \"{}\"", column.path),
             [&] { check_chunk(group.chunks[column.chunk], column, group.rows, file); });
    }
  });
  if (rows != footer.rows())
    fail("damaged: the row groups have {} of the file's {} rows", rows, footer.rows());
}

void read_rows(std::string_view file, std::string_view name, bool is_mapped, const RowVisitor& visit,
               const PathVisitor& check_left_out) {
  const Footer footer = naming(name, [&] { return Footer(file); });
  const Schema schema = naming(name, [&] { return resolve_schema(footer.schema()); });
  naming(name, [&] { check_footer(footer, schema, file); });
  if (check_left_out) std::ranges::for_each(schema.left_out, check_left_out);
  if (!schema.left_out.empty()) {
    warn("{}: leaving out columns that hold bytes or the like: {}", name, list_of_paths(schema.left_out));
  }
  PageAccount account;
  int64_t number = 0;
  footer.for_each_row_group([&](const RowGroup& group) {
    if (group.rows == 0) return;
    RowAssembler assembler(schema, group, file, account);
    for (int64_t left = group.rows; left > 0; --left) {
      ++number;
      visit(naming(name, [&] { return assembler.next(number, left == 1); }), number);
      // What has been read of a mapping would stay resident. Parts still in use are paged in again.
      if (is_mapped && account.passed > 8 * kMiB) {
        madvise(const_cast<char*>(file.data()), file.size(), MADV_DONTNEED);
        account.passed = 0;
      }
    }
  });
}

}  // namespace
}  // namespace parquet

void read_parquet(const Path& file, const parquet::RowVisitor& visit,
                  const parquet::PathVisitor& check_left_out) {
  const MappedFile mapped(file);
  parquet::read_rows(mapped.bytes(), file.string(), true, visit, check_left_out);
}

void read_parquet_bytes(std::string_view bytes, std::string_view name, const parquet::RowVisitor& visit) {
  parquet::read_rows(bytes, name, false, visit, {});
}

}  // namespace temper
