#include "data/files/data_files.h"

#include <algorithm>
#include <optional>
#include <set>

#include "base/error.h"
#include "base/strings.h"
#include "data/files/field_names.h"
#include "data/files/row_reader.h"
#include "data/files/split_names.h"

namespace temper {
namespace {

// Documents beside files of rows count as notes, unless there are more than this and they outweigh the rows.
constexpr int64_t kMostNotes = 5;

struct FolderFile {
  enum class Kind { kRows, kDocument, kUnreadable, kArchive, kOther };

  Path path;
  Path name;  // in the folder, with no extension
  Kind kind;
  std::optional<Split> split;
};
using FileKind = FolderFile::Kind;

bool describes_dataset(const Path& file) {
  static constexpr std::string_view kStems[] = {"readme", "license", "licence", "dataset_info",
                                                "dataset_infos"};
  static constexpr std::string_view kJsonStems[] = {"dataset_dict", "dataset_metadata", "state",    "config",
                                                    "croissant",    "metadata",         "manifest", "stats"};
  const Path name = plain_name(uncompressed_name(file).filename().string());
  return is_one_of(ascii_lower(uncompressed_name(file).stem().string()), kStems) ||
         (name.extension() == ".json" && is_one_of(name.stem().string(), kJsonStems));
}

FileKind kind_of_file(const Path& file) {
  static constexpr std::string_view kTables[] = {".arrow", ".feather", ".xlsx", ".xlsm",
                                                 ".xlsb",  ".xls",     ".ods",  ".numbers"};
  static constexpr std::string_view kArchives[] = {".zip", ".tar", ".tgz", ".bz2", ".xz", ".7z"};
  // Office keeps "~$NAME" beside a file that is open.
  if (describes_dataset(file) || file.filename().string().starts_with("~$")) return FileKind::kOther;
  if (has_data_extension(file)) return is_document(file) ? FileKind::kDocument : FileKind::kRows;
  const std::string extension = extension_of(file);
  if (is_one_of(extension, kTables)) return FileKind::kUnreadable;
  if (!is_one_of(extension, kArchives)) return FileKind::kOther;
  return has_data_extension(file.stem()) ? FileKind::kUnreadable : FileKind::kArchive;
}

// A part of the path that is a split's name alone decides before one with other words, and then the last
// part.
std::optional<SplitName> split_name_of(const Path& name) {
  std::optional<SplitName> found;
  for (const Path& part : name) {
    std::optional<SplitName> own = find_split_name(part.string());
    if (own && (!found || own->other_words.empty() || !found->other_words.empty())) found = std::move(own);
  }
  return found;
}

// Titles such as "blood-test" and "staff-training" have the words of splits by chance.
bool document_is_split(const FolderFile& file, const SplitName& name,
                       const std::set<std::vector<std::string>>& corpora, bool has_train) {
  const bool is_markdown = extension_of(file.path) == ".md";
  if (name.word == "train" && (name.other_words.empty() || !is_markdown)) return true;
  if (!name.other_words.empty()) return !is_markdown && corpora.contains(name.other_words);
  if (name.word.ends_with('s')) return has_train;
  return has_train || !is_markdown || name.word == "test" || name.word == "valid" || name.word == "val";
}

void name_splits(std::vector<FolderFile>& files) {
  std::set<std::vector<std::string>> corpora;  // the words of names such as "wiki.train" and "wiki"
  bool has_train = false, has_training_rows = false;
  for (const FolderFile& file : files) {
    if (file.kind == FileKind::kOther) continue;
    const std::optional<SplitName> name = split_name_of(file.name);
    if (!name) corpora.insert(words_of_name(file.name.filename().string()));
    if (!name || name->split != Split::kTrain) continue;
    if (name->word == "train") corpora.insert(name->other_words);
    has_train = has_train || (name->word == "train" && name->other_words.empty());
    has_training_rows = has_training_rows || file.kind != FileKind::kDocument;
  }
  for (FolderFile& file : files) {
    const std::optional<SplitName> name = split_name_of(file.name);
    if (!name) continue;
    // "dev_questions" is a subject, unless there is a training split for it to differ from.
    const bool is_subject = name->word == "dev" && !has_training_rows && !name->other_words.empty() &&
                            plain_name(file.name.filename().string()).starts_with("dev_");
    if (file.kind == FileKind::kDocument ? document_is_split(file, *name, corpora, has_train) : !is_subject)
      file.split = name->split;
  }
}

// A packed file or a workbook beside a readable file of the same name is where that came from.
void leave_out_sources(std::vector<FolderFile>& files) {
  std::set<Path> readable, paths;
  for (const FolderFile& file : files) {
    paths.insert(file.path);
    if (file.kind == FileKind::kRows) readable.insert(file.name);
  }
  const bool has_data = std::ranges::any_of(files, [](const FolderFile& file) {
    return (file.kind == FileKind::kRows || file.kind == FileKind::kDocument) &&
           file.split.value_or(Split::kTrain) == Split::kTrain;
  });
  const bool has_named_data = std::ranges::any_of(files, [](const FolderFile& file) {
    return file.kind == FileKind::kRows && file.split == Split::kTrain;
  });
  for (FolderFile& file : files) {
    const bool is_unreadable = file.kind == FileKind::kUnreadable || file.kind == FileKind::kArchive;
    const bool is_packed =
        uncompressed_name(file.path) != file.path || (is_unreadable && has_data_extension(file.path.stem()));
    const bool is_aside =
        !file.split && (file.kind == FileKind::kArchive ? has_data : is_unreadable && has_named_data);
    if (is_aside || (is_unreadable && readable.contains(file.name)) ||
        (is_packed && paths.contains(Path(file.path).replace_extension())))
      file.kind = FileKind::kOther;
  }
}

// Beside a training split, "all" is what the splits were made from, and "requirements.txt" is pip's.
void leave_out_beside_training(std::vector<FolderFile>& files) {
  static constexpr std::string_view kWholes[] = {"all", "full", "combined", "complete"};
  const auto is_training = [](const FolderFile& file) {
    return file.kind != FileKind::kOther && file.split == Split::kTrain;
  };
  if (std::ranges::none_of(files, is_training)) return;
  for (FolderFile& file : files) {
    const std::vector<std::string> words = words_of_name(file.name.filename().string());
    const bool is_whole = words.size() == 1 && is_one_of(words[0], kWholes);
    if (!file.split && (is_whole || file.path.filename() == "requirements.txt")) file.kind = FileKind::kOther;
  }
}

// Beside files of rows, a document is a note on them unless it is named as a split.
void leave_out_notes(std::vector<FolderFile>& files, const Path& folder) {
  const auto is_note = [](const FolderFile& file) { return file.kind == FileKind::kDocument && !file.split; };
  const auto has_rows = [](const FolderFile& file) { return file.kind == FileKind::kRows; };
  const auto rows = std::ranges::find_if(files, has_rows);
  if (rows == files.end()) return;
  uintmax_t note_bytes = 0, row_bytes = 0;
  int64_t notes = 0;
  for (FolderFile& file : files) {
    std::error_code error;
    const uintmax_t size = fs::file_size(file.path, error);
    if (has_rows(file) && !error) row_bytes += size;
    if (!is_note(file)) continue;
    note_bytes += error ? 0 : size;
    ++notes;
    file.kind = FileKind::kOther;
  }
  if (notes > kMostNotes && note_bytes > row_bytes) {
    fail(
        "{}: the folder has {} documents, and also rows, in {}; give that file, or move it out to read the "
        "documents, or put them in a subfolder named train to read both",
        folder, notes, rows->path.lexically_relative(folder));
  }
}

}  // namespace

std::vector<Path> visible_files(const Path& folder) {
  std::vector<Path> files;
  std::error_code error, ignored;
  for (fs::recursive_directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    if (entry->path().filename().string().starts_with('.')) {
      entry.disable_recursion_pending();
    } else if (entry->is_symlink(ignored) || !entry->is_directory(ignored)) {
      files.push_back(entry->path());
    }
  }
  if (error) fail("{}: cannot list: {}", folder, error.message());
  std::ranges::sort(files);
  return files;
}

DataFiles find_data_files(const Path& data, bool held_out) {
  if (!is_folder(data)) return {.train = {data}};
  std::vector<FolderFile> files;
  for (const Path& file : visible_files(data)) {
    Path name = uncompressed_name(file.lexically_relative(data)).replace_extension();
    if (has_data_extension(name)) name.replace_extension();
    files.push_back({file, name, kind_of_file(file)});
  }
  name_splits(files);
  leave_out_sources(files);
  leave_out_beside_training(files);
  leave_out_notes(files, data);

  DataFiles found;
  for (const FolderFile& file : files) {
    std::vector<Path>& split = file.split == Split::kValid  ? found.valid
                               : file.split == Split::kTest ? found.test
                                                            : found.train;
    (file.kind == FileKind::kOther ? found.other : split).push_back(file.path);
  }
  const std::vector<Path>& held = found.valid.empty() ? found.test : found.valid;
  if (found.train.empty() && held.empty())
    fail("{}: the folder has no .jsonl, .json, .csv, .tsv, .parquet, .txt or .md file of data", data);
  if (found.train.empty() && !held_out) {
    fail(
        "{}: the folder has only test or validation data, such as {}; to train on such a file, give it by "
        "name",
        data, held[0].lexically_relative(data));
  }
  return found;
}

}  // namespace temper
