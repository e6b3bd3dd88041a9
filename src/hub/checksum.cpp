#include "hub/checksum.h"

#include <fmt/ranges.h>
#include <openssl/evp.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "base/integers.h"
#include "base/log.h"
#include "base/stopwatch.h"

namespace temper {
namespace {

constexpr size_t kSha1Digits = 40;
constexpr size_t kSha256Digits = 64;
constexpr int64_t kMaxFileInGit = 10 * kMiB;  // the hub keeps larger ones in LFS or Xet

}  // namespace

bool is_hash(std::string_view etag) {
  return (etag.size() == kSha1Digits || etag.size() == kSha256Digits) &&
         etag.find_first_not_of("0123456789abcdef") == etag.npos;
}

Checksum::Checksum(std::string etag, int64_t size) : etag_(std::move(etag)) {
  if (!is_hash(etag_)) return;
  const bool sha1 = etag_.size() == kSha1Digits;
  const auto begin = [&] {
    EVP_MD_CTX* context = candidates_.emplace_back(EVP_MD_CTX_new(), EVP_MD_CTX_free).get();
    if (context == nullptr || EVP_DigestInit_ex(context, sha1 ? EVP_sha1() : EVP_sha256(), nullptr) != 1)
      fail("this system's OpenSSL does not compute {}", sha1 ? "SHA-1" : "SHA-256");
  };
  if (sha1 || size <= kMaxFileInGit) {
    begin();
    add(fmt::format("blob {}{}", size, '\0'));
  }
  begin();
}

void Checksum::add(std::string_view bytes) {
  for (const auto& context : candidates_) EVP_DigestUpdate(context.get(), bytes.data(), bytes.size());
}

bool Checksum::add_file(int descriptor, int64_t count, std::string_view name) {
  if (candidates_.empty()) return true;
  const Stopwatch stopwatch;
  std::vector<char> chunk(std::min(count, kMiB));
  for (int64_t done = 0; done < count;) {
    const ssize_t got = pread(descriptor, chunk.data(), std::min(count - done, kMiB), done);
    if (got <= 0) return false;
    add({chunk.data(), static_cast<size_t>(got)});
    done += got;
    if (stopwatch.seconds() > 0.5) {
      show_progress(fmt::format("checking {}: {} of {}", name, format_bytes(done), format_bytes(count)),
                    done == count);
    }
  }
  return true;
}

bool Checksum::matches() {
  return candidates_.empty() || std::ranges::any_of(candidates_, [&](const auto& context) {
           std::array<unsigned char, EVP_MAX_MD_SIZE> hash{};
           unsigned int length = 0;
           EVP_DigestFinal_ex(context.get(), hash.data(), &length);
           return fmt::format("{:02x}", fmt::join(hash.begin(), hash.begin() + length, "")) == etag_;
         });
}

}  // namespace temper
