#include "data/images/image_captions.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "data/files/row_reader.h"
#include "text/tokenizer/pattern.h"

namespace temper {
namespace {

class CaptionRows final : public RowSink {
 public:
  CaptionRows(const Path& file, const std::string& column, CaptionTable& table)
      : file_(file), column_(ascii_lower(column)), table_(table) {}

  void add_row(const Json& row, int64_t line) override {
    try {
      add(row);
    } catch (const Error& error) {
      add_broken(fmt::format("{}:{}: {}", file_.string(), line, error.what()));
    }
  }
  void add_plain_text(std::string_view /*text*/, int64_t line) override {
    fail("{}:{}: expected rows with a file_name and a caption, found plain text", file_.string(), line);
  }
  void add_broken(const std::string& error) override { table_.problems.push_back(error); }

 private:
  // The one value, if any, that the row has under these names. Null counts as none.
  static const Json* value_of(const Json& row, const std::vector<std::string>& names,
                              std::string_view advice) {
    const Json* found = nullptr;
    std::string found_key;
    for (const auto& [key, value] : row.items()) {
      if (std::ranges::count(names, ascii_lower(key)) == 0 || value.is_null()) continue;
      if (found != nullptr && *found != value)
        fail("{} and {} differ{}", to_text(found_key), to_text(key), advice);
      found = &value;
      found_key = key;
    }
    return found;
  }

  std::string caption_in(const Json& row) const {
    constexpr std::string_view kAdvice = ": choose the captions with --caption-column";
    const std::vector<std::string> names =
        column_.empty() ? std::vector<std::string>{"text", "caption", "prompt"} : std::vector{column_};
    const Json* value = value_of(row, names, kAdvice);
    if (value == nullptr) {
      std::vector<std::string> keys;
      for (const auto& [key, other] : row.items()) {
        if (std::ranges::count(names, ascii_lower(key)) > 0) return "";
        keys.push_back(to_text(key));
      }
      fail("expected the column {}, found {}{}", fmt::join(names, " or "), fmt::join(keys, ", "), kAdvice);
    }
    if (value->is_array() && value->size() == 1) value = &value->front();
    if (!value->is_string())
      fail("expected one text as the caption, found {}", value->is_array() ? "a list" : value->type_name());
    const auto& text = value->get_ref<const std::string&>();
    if (std::ssize(text) > kMaxCaptionBytes) fail("the caption is longer than the limit of 64 KiB");
    return std::string(trim_blanks(text));
  }

  void add(const Json& row) {
    const Json* name = value_of(row, {"file_name", "image_file_name", "image_path"}, "");
    if (name == nullptr || !name->is_string()) fail("expected the image's path under \"file_name\"");
    std::string path = name->get<std::string>();
    std::ranges::replace(path, '\\', '/');  // as the datasets library does, for Windows
    const std::string caption = caption_in(row);
    const auto entry =
        table_.captions
            .emplace(std::filesystem::absolute(file_.parent_path() / path).lexically_normal(), caption)
            .first;
    if (entry->second != caption) fail("{} has another caption in an earlier row", to_text(path));
  }

  const Path& file_;
  std::string column_;
  CaptionTable& table_;
};

bool is_ascii_digit(char letter) { return letter >= '0' && letter <= '9'; }

// "2024_holiday", "01_beach" and "12_05" are dates or places in an order.
std::optional<NamedFolder> named_folder(const Path& folder) {
  const std::string name = folder.filename().string();
  const size_t digits = std::ranges::find_if_not(name, is_ascii_digit) - name.begin();
  if (digits == 0 || digits > 3 || name[0] == '0' || name[digits] != '_') return std::nullopt;
  const std::string caption = name.substr(digits + 1);
  if (caption.find_first_not_of("0123456789_-. ") == std::string::npos) return std::nullopt;
  return NamedFolder{folder, std::stoll(name), std::string(trim_blanks(caption))};
}

}  // namespace

bool is_caption_table(const Path& file) {
  const std::string name = ascii_lower(file.filename().string());
  return name == "metadata.jsonl" || name == "metadata.csv" || name == "metadata.parquet";
}

void read_caption_table(const Path& file, const std::string& column, CaptionTable& table) {
  CaptionRows rows(file, column, table);
  read_rows(file, {}, rows);
}

std::optional<NamedFolder> named_folder_of(const Path& image, const Path& top) {
  Path folder = std::filesystem::absolute(image).lexically_normal();
  const Path below = image.lexically_relative(top);
  for (auto left = std::distance(below.begin(), below.end()); left > 0; --left) {
    folder = folder.parent_path();
    if (auto named = named_folder(folder)) return named;
  }
  return std::nullopt;
}

bool has_whole_words(const std::string& text, const std::string& words) {
  // Scripts that are written without spaces, or that join endings to a name, may have a word's edge anywhere.
  constexpr std::string_view kLetter =
      R"((?![\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}])[\p{L}\p{M}\p{N}_])";
  static const Pattern two_letters = Pattern::perl_regex(fmt::format("{0}{0}", kLetter));
  // Whether the characters on both sides of a place are letters.
  const auto is_inside_word = [&](size_t at) {
    if (at == 0 || at == text.size()) return false;
    const size_t begin = utf8::previous(text, at);
    const size_t end = at + utf8::first_character(std::string_view(text).substr(at)).bytes;
    return !two_letters.find_all(std::string_view(text).substr(begin, end - begin)).empty();
  };
  for (size_t at = 0; (at = text.find(words, at)) != std::string::npos; ++at) {
    if (!is_inside_word(at) && !is_inside_word(at + words.size())) return true;
  }
  return false;
}

}  // namespace temper
