#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

// Names from users and servers. Whatever name is accepted here is safe as part of a path.
namespace temper {

struct ModelId {
  std::string owner;
  std::string name;
  std::string revision;  // a branch, a tag, a commit or a ref such as refs/pr/1
  std::string gguf;      // a GGUF file's path or its quantisation, or empty for the model's own files
};

// What the hub says about a file.
struct RemoteFile {
  std::string name;
  bool exists = false;
  std::string commit;  // for a file that does not exist, empty unless the hub vouches for its absence
  std::string etag;
  std::string hash;  // the ETag, or empty if that is no hash of the bytes
  int64_t size = 0;
};

// `owner/name`, then perhaps `:gguf`, then perhaps `@revision`.
std::optional<ModelId> parse_model_id(std::string_view text);

// Whether a file's path in a repository is plain names, with slashes between them.
bool is_plain_path(std::string_view text);

bool is_commit(std::string_view text);

// The value of an ETag header, without its quotes, as the name of a file.
std::optional<std::string> parse_etag(std::string_view header);

}  // namespace temper
