#include "hub/names.h"

#include <algorithm>
#include <cctype>

#include "base/strings.h"

namespace temper {
namespace {

constexpr size_t kMaxName = 96;  // the hub's own limit
constexpr size_t kMaxRevision = 200;
constexpr size_t kMaxFileName = 200;
constexpr size_t kMaxEtag = 128;

bool is_word(std::string_view text, std::string_view punctuation, size_t max_length) {
  const auto allowed = [&](unsigned char c) {
    return std::isalnum(c) != 0 || punctuation.find(static_cast<char>(c)) != punctuation.npos;
  };
  return !text.empty() && text.size() <= max_length && std::ranges::all_of(text, allowed);
}

// "--" separates the owner from the name in the cache.
bool is_name(std::string_view text) {
  return is_word(text, "._-", kMaxName) && text.find_first_of(".-") != 0 && !contains(text, "--") &&
         !contains(text, "..");
}

bool is_path_of_words(std::string_view text, std::string_view punctuation, size_t max_length) {
  const std::string parts = "/" + std::string(text) + "/";
  return is_word(text, punctuation, max_length) && !contains(parts, "//") && !contains(parts, "/.");
}

}  // namespace

std::optional<ModelId> parse_model_id(std::string_view text) {
  const size_t at = text.find('@');
  const size_t colon = text.substr(0, at).find(':');
  const std::string_view repository = text.substr(0, std::min(at, colon));
  const size_t slash = repository.find('/');
  if (slash == repository.npos) return std::nullopt;
  ModelId id{.owner = std::string(repository.substr(0, slash)),
             .name = std::string(repository.substr(slash + 1)),
             .revision = std::string(at == text.npos ? "main" : text.substr(at + 1))};
  if (!is_name(id.owner) || !is_name(id.name) || !is_path_of_words(id.revision, "._-+=/", kMaxRevision))
    return std::nullopt;
  if (colon == text.npos) return id;
  id.gguf = text.substr(0, at).substr(colon + 1);
  return is_plain_path(id.gguf) ? std::optional(id) : std::nullopt;
}

bool is_plain_path(std::string_view text) { return is_path_of_words(text, "._-+/", kMaxFileName); }

bool is_commit(std::string_view text) {
  return text.size() == 40 && text.find_first_not_of("0123456789abcdef") == text.npos;
}

std::optional<std::string> parse_etag(std::string_view header) {
  if (header.starts_with("W/")) header.remove_prefix(2);
  if (header.size() >= 2 && header.front() == '"' && header.back() == '"')
    header = header.substr(1, header.size() - 2);
  if (!is_word(header, "_-", kMaxEtag)) return std::nullopt;
  return std::string(header);
}

}  // namespace temper
