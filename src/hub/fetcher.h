#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "formats/checkpoint.h"
#include "hub/cache.h"
#include "hub/remote.h"

// What every kind of download shares. A file's name is its path in the repository, and a `folder` is empty or
// ends in a slash.
namespace temper {

// The files of a tokenizer in one folder.
struct TokenizerFiles {
  std::string folder;
  std::vector<const char*> optional;
  std::vector<std::vector<const char*>> substitutes;  // sets, of which one is needed without a tokenizer.json

  // Adds to the lists that first_lack() takes.
  void list(const ModelCache& cache, const std::string& commit, std::vector<std::string>& needed,
            std::vector<std::string>& if_there) const;
};

// Whether a language model's tokenizer is there, in any of its formats.
bool has_cached_tokenizer(const ModelCache& cache, const std::string& commit);

// Brings one commit's files from the hub into the cache.
class Fetcher {
 public:
  Fetcher(RemoteModel& remote, const ModelCache& cache, std::string commit)
      : remote_(remote), cache_(cache), commit_(std::move(commit)) {}

  // Fetches a file unless the cache has it. False if the commit has no such file.
  bool fetch(const std::string& name);
  // Fetches the weights in the first of `forms` that the commit has. False if it has none.
  bool fetch_weights(const std::string& folder, std::span<const WeightFiles> forms);
  // Returns the file that the commit lacks, if it has neither a tokenizer.json nor all of the substitutes.
  std::optional<std::string> fetch_tokenizer(const TokenizerFiles& files);

 private:
  bool has_sound_blob(const RemoteFile& file) const;
  void download(const RemoteFile& file);
  void require_space(const RemoteFile& file, const PartialBlob& partial) const;

  RemoteModel& remote_;
  const ModelCache& cache_;
  std::string commit_;
};

// "no FILE" or "a damaged FILE (why)". Nothing if the cache has a sound copy.
std::optional<std::string> lack_of(const ModelCache& cache, const std::string& commit,
                                   const std::string& file);
// The first lack_of() among the `needed` files, and among the `optional` ones that the commit is known to
// have.
std::optional<std::string> first_lack(const ModelCache& cache, const std::string& commit,
                                      const std::vector<std::string>& needed,
                                      const std::vector<std::string>& optional = {});

// The files of the weights that would be read from this snapshot.
std::vector<std::string> cached_weight_files(const ModelCache& cache, const std::string& commit,
                                             const std::string& folder, std::span<const WeightFiles> forms);

struct Download {
  // What keeps the cache from being enough, as lack_of() words it.
  std::function<std::optional<std::string>(const ModelCache&, const std::string& commit)> lack;
  std::function<Path(RemoteModel&, const ModelCache&)> update;
  std::function<Path(const ModelCache&, const std::string& commit)> use_cached;
};

// Updates the cache, or uses what is complete there if the hub is off limits or fails. `name` is for
// messages.
Path update_or_use_cache(const std::string& name, const ModelId& id, const HubSettings& settings,
                         const Download& download);

// Whether `name` is a local file or folder. Throws if it may be one that cannot be examined.
bool is_local(const std::string& name);

// Throws unless `model` is an id.
ModelId id_of(const std::string& model);

// "models/lama", beside a folder called models, is far likelier a slip than somebody's model on the hub.
bool is_mistyped_path(const std::string& model, const ModelId& id);
void refuse_mistyped_path(const std::string& model, const ModelId& id);

}  // namespace temper
