#pragma once

#include "data/images/image_folder.h"
#include "infer/image/image_model.h"

namespace temper {

// Images' latents and prompts' encodings, a file for each, named by a digest of all that it depends on.
class ImageCache {
 public:
  // Reads the images' files for their digests. `source` must outlive the cache.
  ImageCache(const ImageSource& source, std::vector<ImageItem> items, std::vector<std::string> texts);

  const std::vector<ImageItem>& items() const { return items_; }
  const std::vector<std::string>& texts() const { return texts_; }
  // The digest of an item's pixels, wherever its file is.
  const std::string& digest_of(size_t item) const { return digests_[item]; }

  // Encodes what is not in `folder` yet. The encoders leave nothing on the device.
  void fill(Path folder, Backend& backend, const PlanOptions& limits);

  HostTensor patches(size_t item) const;
  EncodedPrompt prompt(const std::string& text) const;

 private:
  Path file_for(std::string_view kind, std::string_view content) const;
  void encode_images(Backend& backend, const std::vector<size_t>& missing, const PlanOptions& limits) const;

  const ImageSource& source_;
  std::vector<ImageItem> items_;
  std::vector<std::string> digests_;
  std::vector<std::string> texts_;
  Path folder_;
};

}  // namespace temper
