#include "data/images/image_files.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/strings.h"
#include "data/files/data_files.h"
#include "data/files/row_reader.h"
#include "data/files/text_input.h"

namespace temper {
namespace {

constexpr int64_t kMaxCaptionBytes = 64 * kKiB;

bool is_among(const Path& name, std::initializer_list<std::string_view> lower_names) {
  return std::ranges::find(lower_names, ascii_lower(name.string())) != lower_names.end();
}

bool has_image_extension(const Path& file) {
  return is_among(file.extension(), {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp"});
}

bool has_unsupported_extension(const Path& file) {
  return is_among(file.extension(), {".heic", ".heif", ".hif", ".avif", ".jxl", ".jp2", ".gif", ".bmp",
                                     ".tif",  ".tiff", ".tga", ".psd",  ".svg", ".exr", ".dng", ".cr2",
                                     ".cr3",  ".nef",  ".arw", ".raf",  ".orf", ".rw2"});
}

// Left by Windows, macOS's archives, Synology's thumbnails and ai-toolkit.
bool is_litter(const Path& name) {
  return is_among(name, {"thumbs.db", "desktop.ini", "icon\r", "__macosx", "@eadir", "_controls",
                         "_latent_cache", "_t_e_cache"});
}

// A run folder among the images must not feed its samples back.
std::vector<Path> wanted_files(const Path& folder, const std::vector<Path>& left_out) {
  std::vector<Path> files = visible_files(folder);
  std::set<Path> runs;
  for (const Path& file : files) {
    if (is_among(file.filename(), {"run.json", "metrics.jsonl"}))
      runs.insert(file.lexically_relative(folder).parent_path());
  }
  std::erase_if(files, [&](const Path& file) {
    Path so_far;
    const auto is_here = [&](const Path& other) { return is_same_file(folder / so_far, other); };
    for (const Path& name : file.lexically_relative(folder)) {
      so_far /= name;
      if (is_litter(name) || runs.contains(so_far) || std::ranges::any_of(left_out, is_here)) return true;
    }
    return false;
  });
  return files;
}

class CaptionFinder {
 public:
  explicit CaptionFinder(const std::string& extension)
      : extension_(extension.starts_with('.') ? extension : "." + extension) {}

  // Returns whether `file` is a caption file.
  bool add(const Path& file) {
    const std::string lower = ascii_lower(file.string());
    if (!lower.ends_with(ascii_lower(extension_))) return false;
    exact_.insert(file);
    any_case_.emplace(lower, file);
    return true;
  }

  // photo.txt or else photo.jpg.txt, in this letter case or else in any.
  Path find(const Path& image) {
    for (Path name : {Path(image).replace_extension(), image}) {
      name += extension_;
      if (exact_.contains(name)) return *used_.insert(name).first;
      if (const auto found = any_case_.find(ascii_lower(name.string())); found != any_case_.end())
        return *used_.insert(found->second).first;
    }
    return {};
  }

  std::vector<Path> unused() const {
    std::vector<Path> files;
    std::set_difference(exact_.begin(), exact_.end(), used_.begin(), used_.end(), std::back_inserter(files));
    return files;
  }

 private:
  std::string extension_;
  std::set<Path> exact_;
  std::map<std::string, Path> any_case_;
  std::set<Path> used_;
};

class CaptionRows final : public RowSink {
 public:
  CaptionRows(const Path& file, const std::string& column, CaptionTable& table)
      : file_(file), column_(ascii_lower(column)), table_(table) {}

  void add_row(Json row, int64_t line) override {
    try {
      add(row);
    } catch (const Error& error) {
      add_broken(fmt::format("{}:{}: {}", file_, line, error.what()));
    }
  }
  void add_json(std::string_view text, int64_t line) override {
    try {
      add_row(parse_row(text, file_.native(), line, {}), line);
    } catch (const Error& error) {
      add_broken(error.what());
    }
  }
  void add_plain_text(std::string_view /*text*/, int64_t line) override {
    fail("{}:{}: expected rows with a file_name and a caption, found plain text", file_, line);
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
        table_.captions.emplace(fs::absolute(file_.parent_path() / path).lexically_normal(), caption).first;
    if (entry->second != caption) fail("{} has another caption in an earlier row", to_text(path));
  }

  const Path& file_;
  std::string column_;
  CaptionTable& table_;
};

// "2024_holiday", "01_beach" and "12_05" are dates or places in an order.
std::optional<NamedFolder> named_folder(const Path& folder) {
  const std::string name = folder.filename().string();
  const size_t digits = name.find_first_not_of("0123456789");
  if (digits == 0 || digits > 3 || name[0] == '0' || name[digits] != '_') return std::nullopt;
  const std::string caption = name.substr(digits + 1);
  if (caption.find_first_not_of("0123456789_-. ") == std::string::npos) return std::nullopt;
  return NamedFolder{folder, std::stoll(name), std::string(trim_blanks(caption))};
}

}  // namespace

ImageFiles find_image_files(const Path& folder, const std::vector<std::string>& caption_extensions,
                            const std::vector<Path>& left_out) {
  if (is_file(folder)) fail("{}: expected a folder of images, found a file", folder);
  ImageFiles found;
  std::vector<CaptionFinder> finders(caption_extensions.begin(), caption_extensions.end());
  std::set<Path> stems;
  for (const Path& file : wanted_files(folder, left_out)) {
    if (has_image_extension(file)) {
      found.images.push_back({file, {}});
      stems.insert(Path(file).replace_extension());
    } else if (has_unsupported_extension(file)) {
      found.unsupported.push_back(file);
    } else if (is_among(file.filename(), {"metadata.jsonl", "metadata.csv", "metadata.parquet"})) {
      found.caption_tables.push_back(file);
    } else if (std::ranges::none_of(finders, [&](CaptionFinder& finder) { return finder.add(file); })) {
      found.other.push_back(file);
    }
  }
  for (CaptionFinder& finder : finders) {
    for (CaptionedFile& each : found.images) {
      if (const Path caption = finder.find(each.image); each.caption.empty()) each.caption = caption;
    }
    for (const Path& file : found.unsupported) finder.find(file);  // which is not also named as a lone one
    for (const Path& file : finder.unused()) found.lone_captions.push_back(file);
  }
  std::erase_if(found.unsupported, [&](const Path& file) {
    return stems.contains(file) || stems.contains(Path(file).replace_extension());
  });
  return found;
}

std::vector<Path> folders_not_for_training(const Path& folder) {
  std::vector<Path> folders = entries_of(folder);
  std::erase_if(folders, [](const Path& entry) { return !is_folder(entry); });
  const auto has = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::any_of(folders, [&](const Path& each) { return is_among(each.filename(), names); });
  };
  const bool has_splits = has({"train", "training"});
  const bool is_kohyas = has({"img", "image", "images"});
  std::erase_if(folders, [&](const Path& each) {
    return !(has_splits &&
             is_among(each.filename(), {"test", "testing", "val", "valid", "validation", "dev", "eval"})) &&
           !(is_kohyas && is_among(each.filename(), {"reg"}));
  });
  return folders;
}

std::string read_caption(const Path& file) {
  TextInput input(file);
  const std::string_view start = input.peek();
  if (start.starts_with("\xFF\xFE") || start.starts_with("\xFE\xFF") ||
      start.substr(0, 4).find('\0') != start.npos)
    fail("{}: expected UTF-8 text, found UTF-16 text or binary data", input.name());
  if (start.starts_with("{\\rtf")) fail("{}: expected plain text, found rich text (RTF)", input.name());
  std::string caption;
  int64_t number = 1;
  for (std::string line; input.read_line(line); ++number) {
    naming(fmt::format("{}:{}", input.name(), number), [&] { check_row_bytes(line); });
    caption += line.substr(0, line.find_last_not_of(" \t\r\n") + 1) + '\n';
    if (std::ssize(caption) > kMaxCaptionBytes)
      fail("{}: the caption is longer than the limit of {}", input.name(), format_bytes(kMaxCaptionBytes));
  }
  return std::string(trim_blanks(caption));
}

void read_caption_table(const Path& file, const std::string& column, CaptionTable& table) {
  CaptionRows rows(file, column, table);
  read_rows(file, {}, rows);
}

std::optional<NamedFolder> named_folder_of(const Path& image, const Path& top) {
  Path folder = fs::absolute(image).lexically_normal();
  const Path below = image.lexically_relative(top);
  for (auto left = std::distance(below.begin(), below.end()); left > 0; --left) {
    folder = folder.parent_path();
    if (auto named = named_folder(folder)) return named;
  }
  return std::nullopt;
}

}  // namespace temper
