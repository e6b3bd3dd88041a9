#include "models/image/pipeline.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "base/json_fields.h"
#include "hub/cache.h"
#include "hub/pipelines.h"

namespace temper {
namespace {

const ImageFamily& family_in_index(const JsonFields& index) {
  const std::string name = index.text("_class_name");
  std::vector<std::string> known;
  for (const ImageFamily* family : image_families()) {
    if (family->pipeline_class == name) return *family;
    known.push_back(fmt::format("{} ({})", family->pipeline_class, family->name));
  }
  fail("{}: the pipeline {} is not supported: Temper runs {}", index.source(), to_text(name),
       fmt::join(known, " and "));
}

std::vector<ImageFamily::Part> known_parts(const ImageFamily& family) {
  using enum PipelinePart::Kind;
  std::vector<ImageFamily::Part> parts{{{"scheduler", kScheduler}, {"FlowMatchEulerDiscreteScheduler"}},
                                       {{"vae", kDiffusersModel}, {"AutoencoderKL"}},
                                       {{"tokenizer", kTokenizer}, {}}};
  parts.insert(parts.end(), family.text_parts.begin(), family.text_parts.end());
  parts.push_back({{"transformer", kDiffusersModel}, {std::string(family.transformer_class)}});
  return parts;
}

// An entry is [library, class], or [null, null] for a part that is left out.
bool names_a_class(const Json& entry) {
  return entry.is_array() && entry.size() == 2 && entry[1].is_string();
}

std::vector<PipelinePart> parts_in_index(const Path& file) {
  const JsonFields index(file);
  std::vector<PipelinePart> parts;
  for (const auto& [part, classes] : known_parts(family_in_index(index))) {
    const Json* entry = index.find(part.folder.c_str());
    if (entry == nullptr || !names_a_class(*entry))
      index.reject(part.folder.c_str(), "a library and a class");
    if (!classes.empty() && std::count(classes.begin(), classes.end(), (*entry)[1].get<std::string>()) == 0)
      index.reject(part.folder.c_str(), fmt::format("{}", fmt::join(classes, " or ")));
    parts.push_back(part);
  }
  return parts;
}

}  // namespace

std::string Pipeline::known_as() const {
  const Path snapshots = Path(name).parent_path();
  return snapshots.filename() == "snapshots" ? id_of_cache_folder(snapshots.parent_path()).value_or(name)
                                             : name;
}

Pipeline find_pipeline(const std::string& model, ModelFiles files) {
  const Path folder = locate_pipeline(model, files, parts_in_index);
  const Path file = folder / kPipelineIndexFile;
  const std::vector<PipelinePart> parts = parts_in_index(file);
  for (const PipelinePart& part : parts) {
    if (!is_folder(folder / part.folder))
      fail("{}: no such folder, though {} lists it", folder / part.folder, kPipelineIndexFile);
  }
  const JsonFields index(file);
  const ImageFamily* family = &family_in_index(index);
  for (const std::string& key : index.unread_keys()) {
    // These two serve only an IP-Adapter's image as a prompt.
    if (key == "image_encoder" || key == "feature_extractor") continue;
    if (names_a_class(index.at(key.c_str())) && std::ranges::count(parts, key, &PipelinePart::folder) == 0)
      fail("{}: the pipeline has a {}, which Temper does not run", file, to_text(key));
  }
  if (folder != model) return {family, folder, model.substr(0, model.find('@')), folder.filename().string()};
  return {family, folder, fs::canonical(folder).string(), ""};
}

}  // namespace temper
