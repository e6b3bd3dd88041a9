// Which images a run trains on, and which it holds out.

#include <cmath>

#include "base/digest.h"
#include "base/error.h"
#include "jobs/train/image_setup.h"
#include "jobs/train/train_data.h"

namespace temper {
namespace {

std::vector<ImageSet> sets_of(const TrainOptions& options) {
  if (!options.image.sets.empty()) return options.image.sets;
  ImageSet set = options.image.set;
  set.folder = options.data;
  return {set};
}

// An image is held out at all its sizes and in all its orientations, or not at all.
std::set<Path> hold_out_files(const std::vector<ImageItem>& items, double fraction, uint64_t seed) {
  std::vector<Path> files;
  std::set<Path> seen;
  for (const ImageItem& item : items) {
    if (seen.insert(item.file).second) files.push_back(item.file);
  }
  const auto count = static_cast<int64_t>(std::ceil(fraction * static_cast<double>(files.size())));
  if (count >= std::ssize(files)) fail("--valid {} would hold out all {} images", fraction, files.size());
  Random(seed, kHoldOutStream).shuffle(files);
  return {files.begin(), files.begin() + count};
}

ImageCache list_all(const TrainOptions& options, const ImageSource& source,
                    std::span<const SampleOptions> samples, std::vector<size_t>& train,
                    std::vector<size_t>& valid) {
  const std::optional<double> fraction = as_number(options.valid);
  const ImageListing listing{options.image.trigger, source.pixels_to_a_patch(), options.read.skip_bad_rows,
                             options.image.rules, fraction ? "" : options.valid};
  const std::vector<ImageSet> sets = sets_of(options);
  for (const ImageSet& set : sets) {
    if (is_same_file(set.folder, options.output))
      fail("{}: this holds the images; choose another output", options.output);
  }
  std::vector<ImageItem> items = list_images(sets, listing);
  const size_t own = items.size();
  const std::set<Path> held = hold_out_files(items, fraction.value_or(0), options.seed);
  if (!fraction) {
    ImageSet apart = sets.front();
    apart.folder = options.valid;
    const std::vector<ImageItem> more = list_images({apart}, listing);
    items.insert(items.end(), more.begin(), more.end());
  }

  const std::vector<std::string> for_samples = texts_of(source, samples);
  std::set<std::string> texts(for_samples.begin(), for_samples.end());
  for (size_t i = 0; i < items.size(); ++i) {
    ImageItem& item = items[i];
    if (i >= own || held.contains(item.file)) {
      valid.push_back(i);
      item.caption_dropout = 0;
    } else {
      train.insert(train.end(), item.repeats, i);
    }
    texts.insert(item.caption);
    if (item.caption_dropout > 0) texts.insert(item.dropped_caption);
  }
  return {source, std::move(items), {texts.begin(), texts.end()}};
}

}  // namespace

ImageData::ImageData(const TrainOptions& options, const ImageSource& source,
                     std::span<const SampleOptions> samples)
    : cache(list_all(options, source, samples, train, valid)), blank(blank_prompts(source, cache.texts())) {
  for (const ImageItem& item : cache.items()) {
    const Size grid = source.grid_of(item.size);
    layouts.insert({grid, blank(item.caption).tokens.shape[0]});
    if (item.caption_dropout > 0) layouts.insert({grid, blank(item.dropped_caption).tokens.shape[0]});
  }
}

std::string ImageData::fingerprint(const std::vector<size_t>& list) const {
  std::string all;
  for (const size_t i : list) {
    const ImageItem& item = cache.items()[i];
    all += fmt::format("{} {} {} {}\n", cache.digest_of(i), digest(item.caption),
                       digest(item.dropped_caption), item.caption_dropout);
  }
  return digest(all);
}

}  // namespace temper
