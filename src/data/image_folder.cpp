#include "data/image_folder.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "base/error.h"
#include "base/log.h"
#include "base/share_out.h"
#include "data/buckets.h"
#include "data/excerpt.h"
#include "data/image_files.h"
#include "data/text_input.h"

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
  if (!files.empty()) warn("{}: {} ({}): {}", folder.string(), what, files.size(), names.text());
}

std::string with_trigger(const std::string& caption, const std::vector<std::string>& triggers) {
  std::string text = fill_in_trigger(caption, triggers.empty() ? "" : triggers.front());
  for (const std::string& trigger : triggers) {
    if (text.find(trigger) == std::string::npos) text.insert(0, trigger + " ");
  }
  return std::string(trim_blanks(text));
}

struct CheckedPicture {
  PictureFacts facts;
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
    const ImageFiles files = find_image_files(set.folder, set.caption_extension);
    warn_of_files(set.folder, "not used, until converted to PNG, JPEG or WebP", files.unsupported);
    warn_of_files(set.folder, "captions without a picture", files.lone_captions);
    warn_of_files(set.folder, "not used, being neither pictures nor captions", files.other);
    if (files.pictures.empty())
      fail("{}: the folder has no .png, .jpg, .jpeg or .webp picture", set.folder.string());

    const std::vector<CheckedPicture> checked =
        check_all(files.pictures, set.default_caption || !triggers.empty(), set);
    const std::string fallback = set.default_caption.value_or("");
    std::map<std::string, std::vector<Path>> remarks;
    for (size_t i = 0; i < checked.size(); ++i) {
      const auto& [facts, caption, problems] = checked[i];
      problems_.insert(problems_.end(), problems.begin(), problems.end());
      ++(problems.empty() ? good_ : bad_);
      if (!problems.empty()) continue;
      const ImageItem item{.file = files.pictures[i].picture,
                           .caption = with_trigger(caption.empty() ? fallback : caption, triggers),
                           .dropped_caption = with_trigger("", triggers),
                           .caption_dropout = set.caption_dropout};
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
      log_line((options_.skip_bad ? "warning: skipped " : "") + problems_[i]);
    if (problems_.size() > kMostProblems) inform("... and {} more", problems_.size() - kMostProblems);
    if (bad_ > 0 && (!options_.skip_bad || good_ == 0)) {
      fail("{} of {} cannot be used{}{}", bad_, count_of_things(bad_ + good_, "picture"),
           problems_.size() == 1 ? ": " + problems_.front() : ", as listed above",
           good_ == 0 ? "" : ". --skip-bad-rows trains on the rest");
    }
    announce();
    return std::move(items_);
  }

 private:
  CheckedPicture check(const CaptionedFile& files, bool has_fallback, const ImageSet& set) const {
    CheckedPicture checked;
    const auto attempt = [&](const auto& action) {
      try {
        action();
      } catch (const Error& error) {
        checked.problems.emplace_back(error.what());
      }
    };
    const std::string name = files.picture.string();
    attempt([&] {
      checked.facts = check_picture(files.picture);
      if (const auto [width, height] = checked.facts.size; std::min(width, height) < options_.multiple)
        fail("{}: {} x {} pixels is below this model's least, {} on a side", name, width, height,
             options_.multiple);
    });
    attempt([&] {
      if (!files.caption.empty()) checked.caption = read_caption(files.caption);
      if (!checked.caption.empty() || has_fallback) return;
      const Path wanted = files.caption.empty() ? Path(files.picture).replace_extension(set.caption_extension)
                                                : files.caption;
      fail("{}: its caption {} is {} (write it, or give --trigger or --default-caption)", name,
           wanted.filename().string(), files.caption.empty() ? "missing" : "empty");
    });
    return checked;
  }

  std::vector<CheckedPicture> check_all(const std::vector<CaptionedFile>& files, bool has_fallback,
                                        const ImageSet& set) const {
    constexpr int64_t kPixelsEach = 1 << 20;
    const int64_t count = std::ssize(files);
    const int64_t threads = std::min({count, kMaxCheckThreads, threads_for(count * kPixelsEach)});
    std::vector<CheckedPicture> checked(count);
    share_out(count, threads, [&](int64_t i) {
      checked[i] = check(files[i], has_fallback, set);
      // The first thread, which is this one, speaks for all.
      if (count > 100 && i < count / threads)
        show_progress(fmt::format("checking pictures: {}%", 100 * (i + 1) / (count / threads)),
                      i + 1 == count / threads);
    });
    return checked;
  }

  // Returns what the user should hear of it.
  std::vector<std::string> add_sizes(ImageItem item, Size size, const ImageSet& set) {
    std::map<Size, int64_t> buckets;  // a small picture can have the same at several resolutions
    double cropped = 0;
    for (const int64_t resolution : set.resolutions)
      buckets[bucket_for(size, resolution, options_.multiple)] += set.repeats;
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
    const int64_t largest = *std::max_element(set.resolutions.begin(), set.resolutions.end());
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
    std::sort(commonest.begin(), commonest.end(), [](const auto& a, const auto& b) {
      return std::tie(b.second, a.first) < std::tie(a.second, b.first);
    });
    Excerpt sizes(kMostNamed);
    for (const auto& [size, count] : commonest)
      sizes.add(fmt::format("{}x{} ({})", size.width, size.height, count));
    inform("Data: {}{}, {} in an epoch, in {}: {}", count_of_things(good_, "picture"),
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

Picture read_item(const ImageItem& item) {
  return turn_picture(fit_picture(read_picture(item.file), item.size),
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
