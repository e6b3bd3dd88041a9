#include "data/images/image_folder.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "data/files/excerpt.h"
#include "data/files/text_input.h"
#include "data/images/image_files.h"
#include "system/parallel_for.h"
#include "text/tokenizer/pattern.h"

namespace temper {
namespace {

constexpr size_t kMostNamed = 10;      // in a warning
constexpr size_t kMostProblems = 100;  // each on its own line
constexpr int64_t kMaxCheckThreads = 8;
constexpr double kLargeCrop = 0.25;

std::string count_of_things(size_t count, std::string_view thing) {
  return fmt::format("{} {}{}", count, thing, count == 1 ? "" : "s");
}

void warn_of_files(const Path& folder, std::string_view what, const std::vector<Path>& files) {
  Excerpt names(kMostNamed);
  for (const Path& file : files) names.add(file.lexically_relative(folder).string());
  if (!files.empty()) warn("{}: {} ({}): {}", folder, what, files.size(), names.text());
}

// Whether `words` are in the text, and not as part of a longer word. `text` and `words` are UTF-8.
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

std::string with_trigger(const std::string& caption, const std::vector<std::string>& triggers,
                         int64_t rules) {
  std::string text = fill_in_trigger(caption, triggers.empty() ? "" : triggers.front());
  const bool has_placeholder = text != caption;
  for (const std::string& trigger : triggers) {
    const bool is_there =
        rules == 1 ? contains(text, trigger)
                   : (has_placeholder && trigger == triggers.front()) || has_whole_words(text, trigger);
    if (!is_there) text.insert(0, trigger + " ");
  }
  return std::string(trim_blanks(text));
}

// An image, and whatever may give it a caption.
struct FoundImage {
  CaptionedFile files;
  std::string listed_caption;  // in a metadata file
  std::optional<NamedFolder> folder;
};

struct CheckedImage {
  ImageFacts facts;
  std::string caption;
  std::vector<std::string> problems;
};

class ImageLister {
 public:
  explicit ImageLister(const ImageListing& options) : options_(options) {}

  void add(const ImageSet& set) {
    for (const int64_t resolution : set.resolutions) {
      if (resolution < options_.multiple)
        fail("a resolution of {} is below this model's least, {}", resolution, options_.multiple);
    }
    std::vector<std::string> triggers{set.trigger, options_.trigger};
    std::erase_if(triggers, [](const std::string& trigger) { return trim_blanks(trigger).empty(); });
    for (const std::string& text : {set.trigger, options_.trigger, set.default_caption.value_or("")})
      naming("the trigger word or default caption", [&] { check_row_bytes(text); });
    const std::vector<FoundImage> found = find_images(set);
    const std::vector<CheckedImage> checked = check_all(found, set.default_caption || !triggers.empty(), set);
    const std::string fallback = set.default_caption.value_or("");
    std::map<std::string, std::vector<Path>> remarks;
    for (size_t i = 0; i < checked.size(); ++i) {
      const auto& [facts, caption, problems] = checked[i];
      problems_.insert(problems_.end(), problems.begin(), problems.end());
      ++(problems.empty() ? good_ : bad_);
      if (!problems.empty()) continue;
      const ImageItem item{
          .file = found[i].files.image,
          .caption = with_trigger(caption.empty() ? fallback : caption, triggers, options_.rules),
          .dropped_caption = with_trigger("", triggers, options_.rules),
          .caption_dropout = set.caption_dropout,
          .repeats = set.repeats * found[i].folder.value_or(NamedFolder()).repeats};
      if (caption.empty())
        remarks[fmt::format("no caption, so trained with \"{}\"", item.caption)].push_back(item.file);
      if (facts.animated) remarks["animated, so only the first frame is used"].push_back(item.file);
      if (facts.other_colours)
        remarks["taken as sRGB, though they have another colour profile"].push_back(item.file);
      for (const std::string& remark : add_sizes(item, facts.size, set)) remarks[remark].push_back(item.file);
    }
    for (const auto& [remark, named] : remarks) warn_of_files(set.folder, remark, named);
  }

  std::vector<ImageItem> finish() {
    for (size_t i = 0; i < std::min(problems_.size(), kMostProblems); ++i)
      options_.skip_bad ? warn("skipped {}", problems_[i]) : log_line(problems_[i]);
    if (problems_.size() > kMostProblems) inform("... and {} more", problems_.size() - kMostProblems);
    if (bad_ > 0 && (!options_.skip_bad || good_ == 0)) {
      fail("{} of {} cannot be used{}{}", bad_, count_of_things(bad_ + good_, "image"),
           problems_.size() == 1 ? ": " + problems_.front() : ", as listed above",
           good_ == 0 ? "" : ". --skip-bad-rows trains on the rest");
    }
    announce();
    return std::move(items_);
  }

 private:
  ImageFiles find_files(const ImageSet& set) {
    std::vector<std::string> extensions{set.caption_extension};
    std::vector<Path> left_out;
    if (options_.rules > 1) {
      if (set.caption_extension == ImageSet().caption_extension)
        extensions.emplace_back("caption");  // Kohya's
      left_out = folders_not_for_training(set.folder);
      for (const Path& folder : left_out) inform("{} is not trained on, because of its name", folder);
      if (!options_.held_out.empty()) left_out.push_back(options_.held_out);
    }
    ImageFiles files = find_image_files(set.folder, extensions, left_out);
    if (options_.rules == 1) files.unsupported.clear();
    warn_of_files(set.folder, "captions without an image", files.lone_captions);
    warn_of_files(set.folder, "not used, being neither images nor captions", files.other);
    for (const Path& file : files.unsupported)
      problems_.push_back(file.string() + ": convert this image to PNG, JPEG or WebP");
    bad_ += files.unsupported.size();
    if (files.images.empty() && files.unsupported.empty())
      fail("{}: the folder has no .png, .jpg, .jpeg or .webp image", set.folder);
    return files;
  }

  // Metadata files are read only where they are needed, since they may be about something else.
  CaptionTable listed_captions(const ImageFiles& files, const ImageSet& set) const {
    if (!set.caption_column.empty() && files.caption_tables.empty())
      fail("{}: --caption-column needs a metadata.jsonl, .csv or .parquet file here", set.folder);
    CaptionTable table;
    const bool all_have_files =
        std::ranges::none_of(files.images, [](const CaptionedFile& each) { return each.caption.empty(); });
    if (options_.rules == 1 || (all_have_files && set.caption_column.empty())) {
      warn_of_files(set.folder, "not used for captions", files.caption_tables);
      return table;
    }
    for (const Path& file : files.caption_tables) read_caption_table(file, set.caption_column, table);
    if (table.problems.empty()) return table;
    const std::string rows = count_of_things(table.problems.size(), "row");
    if (!options_.skip_bad)
      fail("{} (in all, {} cannot be used; --skip-bad-rows reads the rest)", table.problems.front(), rows);
    warn("skipped {}, such as {}", rows, table.problems.front());
    return table;
  }

  std::vector<FoundImage> find_images(const ImageSet& set) {
    const ImageFiles files = find_files(set);
    CaptionTable table = listed_captions(files, set);
    const size_t rows = table.captions.size();
    std::vector<FoundImage> found;
    std::set<Path> named;
    for (const CaptionedFile& each : files.images) {
      FoundImage& image = found.emplace_back(FoundImage{each});
      if (auto row = table.captions.extract(fs::absolute(each.image).lexically_normal()))
        image.listed_caption = std::move(row.mapped());
      if (set.folder_names && options_.rules > 1) image.folder = named_folder_of(each.image, set.folder);
      if (image.folder && named.insert(image.folder->folder).second) {
        inform(
            "The folder {} gives its images {}, and {:?} where they have no caption (unless "
            "--no-folder-names)",
            image.folder->folder.filename(), count_of_things(image.folder->repeats, "repeat"),
            image.folder->caption);
      }
    }
    std::vector<Path> absent;
    absent.reserve(table.captions.size());
    for (const auto& [file, caption] : table.captions) absent.push_back(file);
    if (rows > 0 && absent.size() == rows) {
      fail("{}: none of its rows names an image here; the first is for {}", files.caption_tables.front(),
           absent.front());
    }
    warn_of_files(fs::absolute(set.folder), "rows of metadata without an image", absent);
    return found;
  }

  CheckedImage check(const FoundImage& found, bool has_fallback, const ImageSet& set) const {
    const CaptionedFile& files = found.files;
    CheckedImage checked;
    const auto attempt = [&](const auto& action) {
      try {
        action();
      } catch (const Error& error) {
        checked.problems.emplace_back(error.what());
      }
    };
    const std::string name = files.image.string();
    attempt([&] {
      checked.facts = check_image(files.image);
      if (const auto [width, height] = checked.facts.size; std::min(width, height) < options_.multiple)
        fail("{}: {} x {} pixels is below this model's least, {} on a side", name, width, height,
             options_.multiple);
    });
    attempt([&] {
      if (!set.caption_column.empty()) checked.caption = found.listed_caption;
      if (checked.caption.empty() && !files.caption.empty()) checked.caption = read_caption(files.caption);
      if (checked.caption.empty()) checked.caption = found.listed_caption;
      if (checked.caption.empty() && found.folder && !set.default_caption) {
        checked.caption = found.folder->caption;
        naming(name + ": its folder's name", [&] { check_row_bytes(checked.caption); });
      }
      if (!checked.caption.empty() || has_fallback) return;
      const Path wanted =
          files.caption.empty() ? Path(files.image).replace_extension(set.caption_extension) : files.caption;
      fail("{}: its caption {} is {} (write it, or give --trigger or --default-caption)", name,
           wanted.filename(), files.caption.empty() ? "missing" : "empty");
    });
    return checked;
  }

  std::vector<CheckedImage> check_all(const std::vector<FoundImage>& files, bool has_fallback,
                                      const ImageSet& set) const {
    constexpr int64_t kPixelsEach = 1 << 20;
    const int64_t count = std::ssize(files);
    if (count == 0) return {};
    const int64_t threads = std::min({count, kMaxCheckThreads, threads_for(count * kPixelsEach)});
    std::vector<CheckedImage> checked(count);
    parallel_for(count, threads, [&](int64_t i) {
      checked[i] = check(files[i], has_fallback, set);
      // The calling thread's share stands for the progress of all.
      if (count > 100 && i < count / threads)
        show_progress(fmt::format("checking images: {}%", 100 * (i + 1) / (count / threads)),
                      i + 1 == count / threads);
    });
    return checked;
  }

  // Adds the item at each resolution and flip. Returns the warnings about its image.
  std::vector<std::string> add_sizes(ImageItem item, Size size, const ImageSet& set) {
    std::map<Size, int64_t> buckets;  // a small image can have the same at several resolutions
    double cropped = 0;
    for (const int64_t resolution : set.resolutions)
      buckets[bucket_for(size, resolution, options_.multiple)] += item.repeats;
    for (const auto& [bucket, repeats] : buckets) {
      cropped = std::max(cropped, cropped_share(size, bucket));
      item.size = bucket;
      item.repeats = repeats;
      for (const int flips : {0, 1, 2, 3}) {
        item.flip_x = (flips & 1) != 0;
        item.flip_y = (flips & 2) != 0;
        if ((set.flip_x || !item.flip_x) && (set.flip_y || !item.flip_y)) items_.push_back(item);
      }
    }
    std::vector<std::string> remarks;
    if (cropped > kLargeCrop) remarks.emplace_back("cropped by more than a quarter");
    const int64_t largest = *std::ranges::max_element(set.resolutions);
    if (size.area() < largest * largest)
      remarks.push_back(fmt::format("smaller than {0} x {0}, and not enlarged", largest));
    return remarks;
  }

  void announce() const {
    std::map<Size, int64_t> counts;
    int64_t total = 0;
    for (const ImageItem& item : items_) {
      counts[item.size] += item.repeats;
      total += item.repeats;
    }
    std::vector<std::pair<Size, int64_t>> commonest(counts.begin(), counts.end());
    std::ranges::sort(commonest, [](const auto& a, const auto& b) {
      return std::tie(b.second, a.first) < std::tie(a.second, b.first);
    });
    Excerpt sizes(kMostNamed);
    for (const auto& [size, count] : commonest)
      sizes.add(fmt::format("{}x{} ({})", size.width, size.height, count));
    inform("Data: {}{}, {} in an epoch, in {}: {}", count_of_things(good_, "image"),
           bad_ > 0 ? fmt::format(" ({} skipped)", bad_) : "", count_of_things(total, "example"),
           count_of_things(counts.size(), "size"), sizes.text());
  }

  const ImageListing& options_;
  std::vector<ImageItem> items_;
  std::vector<std::string> problems_;
  size_t good_ = 0;
  size_t bad_ = 0;
};

}  // namespace

std::vector<ImageItem> list_images(const std::vector<ImageSet>& sets, const ImageListing& options) {
  ImageLister lister(options);
  for (const ImageSet& set : sets) lister.add(set);
  return lister.finish();
}

Image read_item(const ImageItem& item) {
  return turn_image(fit_image(read_image(item.file), item.size),
                    {.flip_x = item.flip_x, .flip_y = item.flip_y});
}

std::string fill_in_trigger(const std::string& text, const std::string& trigger) {
  std::string filled = text;
  for (const std::string_view mark : {"[trigger]", "[name]"}) {
    for (size_t at = 0; (at = filled.find(mark, at)) != std::string::npos; at += trigger.size())
      filled.replace(at, mark.size(), trigger);
  }
  return filled;
}

}  // namespace temper
