#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

struct evp_md_ctx_st;

namespace temper {

// Whether an ETag has the form of a SHA-1 or a SHA-256.
bool is_hash(std::string_view etag);

// Compares a file's bytes with its ETag. The hub gives a large file's SHA-256 and a small file's git object
// id, which is a SHA-1 or a SHA-256 of "blob SIZE\0" and the bytes. Some mirrors give a plain SHA-1.
class Checksum {
 public:
  // An `etag` that is no hash matches any bytes.
  Checksum(std::string etag, int64_t size);

  void add(std::string_view bytes);
  // The first `count` bytes of an open file. False if they cannot all be read. `name` is shown as progress.
  bool add_file(int descriptor, int64_t count, std::string_view name);
  bool matches();  // once, after the last byte

 private:
  std::string etag_;
  std::vector<std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)>> candidates_;
};

}  // namespace temper
