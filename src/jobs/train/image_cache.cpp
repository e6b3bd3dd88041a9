#include "jobs/train/image_cache.h"

#include "base/digest.h"
#include "base/error.h"
#include "base/log.h"
#include "quant/host_tensor.h"

namespace temper {
namespace {

HostTensor cached(const TensorMap& tensors, const char* key, const Path& file) {
  const auto found = tensors.find(key);
  if (found == tensors.end() || found->second.shape.size() != 2) fail("{}: this is damaged: remove it", file);
  return found->second;
}

}  // namespace

ImageCache::ImageCache(const ImageSource& source, std::vector<ImageItem> items,
                       std::vector<std::string> texts)
    : source_(source), items_(std::move(items)), texts_(std::move(texts)) {
  std::map<Path, std::string> of_files;
  for (const ImageItem& item : items_) {
    std::string& of_file = of_files[item.file];
    if (of_file.empty()) of_file = digest(MappedFile(item.file).bytes());
    digests_.push_back(digest(
        fmt::format("{} {}x{} {} {}", of_file, item.size.width, item.size.height, item.flip_x, item.flip_y)));
  }
}

Path ImageCache::file_for(std::string_view kind, std::string_view content) const {
  const std::string key = fmt::format("{}@{} {} {}", source_.pipeline.name, source_.pipeline.revision,
                                      source_.prompt_length, content);
  return folder_ / fmt::format("{}-{}.safetensors", kind, digest(key));
}

// The latents are one draw from the encoder's distribution, which depends only on the image.
void ImageCache::encode_images(Backend& backend, const std::vector<size_t>& missing,
                               const PlanOptions& limits) const {
  std::set<Size> distinct;
  for (const size_t i : missing) distinct.insert(items_[i].size);
  const std::vector<Size> sizes(distinct.begin(), distinct.end());
  const Path& vae = source_.vae_config.folder;
  const int64_t before = backend.requested_bytes();
  int64_t needed = backend.count_only([&] { const VaeEncoder trial(backend, vae, sizes); });
  needed += backend.requested_bytes() - before;
  if (const int64_t room = room_on(backend, limits); needed > room) {
    fail("encoding the images needs {} on {}, but there is room for {}: lower --resolution",
         format_bytes(needed), backend.info().id, format_bytes(room));
  }

  const VaeEncoder encoder(backend, vae, sizes);
  for (size_t done = 0; done < missing.size(); ++done) {
    const ImageItem& item = items_[missing[done]];
    const std::string& key = digests_[missing[done]];
    auto [latents, deviation] = encoder.encode(read_item(item));
    Random random(std::stoull(key.substr(0, 16), nullptr, 16));
    const std::vector<float> noise = gaussian_noise(random, std::ssize(latents));
    for (size_t i = 0; i < latents.size(); ++i) latents[i] += deviation[i] * noise[i];
    if (!all_finite(latents))
      fail("{}: its latents are not finite: check the VAE's weights, or run `temper doctor`", item.file);
    const Size grid = source_.grid_of(item.size);
    write_safetensors(file_for("picture", key),
                      {{"patches", HostTensor::from_floats(to_patches(source_.config, latents, grid),
                                                           {grid.area(), source_.config.patch_width})}});
    show_progress(fmt::format("Encoding images: {}/{}", done + 1, missing.size()),
                  done + 1 == missing.size());
  }
}

void ImageCache::fill(Path folder, Backend& backend, const PlanOptions& limits) {
  folder_ = std::move(folder);
  // Prompts come first: they take far less time than images, and have more files that may be at fault.
  std::vector<std::string> prompts = texts_;
  std::erase_if(prompts, [&](const std::string& text) { return fs::exists(file_for("prompt", text)); });
  if (!prompts.empty()) {
    encode_prompts(backend, source_.pipeline, prompts, source_.prompt_length,
                   [&](size_t i, EncodedPrompt encoded) {
                     TensorMap tensors{{"tokens", std::move(encoded.tokens)}};
                     if (source_.config.family->has_clip) tensors["pooled"] = std::move(encoded.pooled);
                     write_safetensors(file_for("prompt", prompts[i]), tensors);
                   });
  }

  std::vector<size_t> images;
  for (size_t i = 0; i < items_.size(); ++i) {
    if (!fs::exists(file_for("picture", digests_[i]))) images.push_back(i);
  }
  if (!images.empty()) encode_images(backend, images, limits);
  backend.release_workspace();
}

HostTensor ImageCache::patches(size_t item) const {
  const Path file = file_for("picture", digests_[item]);
  HostTensor tensor = cached(read_safetensors(file), "patches", file);
  if (tensor.count() != source_.grid_of(items_[item].size).area() * source_.config.patch_width)
    fail("{}: this is from another model: remove it", file);
  return tensor;
}

EncodedPrompt ImageCache::prompt(const std::string& text) const {
  const Path file = file_for("prompt", text);
  const TensorMap tensors = read_safetensors(file);
  return {cached(tensors, "tokens", file),
          source_.config.family->has_clip ? cached(tensors, "pooled", file) : HostTensor()};
}

}  // namespace temper
