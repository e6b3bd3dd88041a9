#include "backend/gpu/compile/kernel_cache.h"

#include <utility>

#include "base/digest.h"
#include "base/error.h"
#include "base/integers.h"
#include "base/log.h"

namespace temper::gpu {

Path cache_folder() {
  const auto chosen = environment("TEMPER_CACHE");
  return (chosen ? Path(*chosen) : user_cache_folder() / "temper") / "kernels";
}

std::string cache_key(std::initializer_list<std::string_view> parts) {
  std::string digests;
  for (const std::string_view part : parts) digests += digest(part);
  return digest(digests);
}

std::optional<std::string> read_cached(const std::string& key) {
  try {
    const std::string entry = read_file(cache_folder() / key, 256 * kMiB);
    if (entry.size() < kDigestLength) return std::nullopt;
    std::string bytes = entry.substr(kDigestLength);
    if (entry.starts_with(digest(bytes))) return bytes;
    return std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

void write_cached(const std::string& key, std::string_view bytes) {
  try {
    make_folders(cache_folder());
    write_file(cache_folder() / key, digest(bytes).append(bytes));
  } catch (const Error& error) {
    static bool warned = false;
    if (!std::exchange(warned, true))
      warn("{}; kernels will be compiled on every run (set TEMPER_CACHE)", error.what());
  }
}

}  // namespace temper::gpu
