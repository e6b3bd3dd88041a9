#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>

#include "base/json.h"
#include "formats/gguf/gguf.h"
#include "models/language/decoder_config.h"

// The keys of a GGUF file that start with the architecture's name, which is left out of `name` here.
namespace temper {

// What GgufArchitecture::read is given: a file's keys, and the config.json that they have come to so far. A
// key that nothing reads is refused afterwards.
class GgufConfigReader {
 public:
  GgufConfigReader(const GgufFile& file, std::string_view architecture);

  const std::string& key(std::string_view name);  // in full, and marked as read
  bool has(std::string_view name) { return file.metadata.values.contains(key(name)); }
  // A key without a default is required.
  int64_t count(std::string_view name, std::optional<int64_t> otherwise = {});
  // For each layer, from a list or from one number for all. They may be 0.
  std::vector<int64_t> counts(std::string_view name, std::optional<int64_t> otherwise = {});
  double real(std::string_view name, std::optional<double> otherwise = {});
  bool flag(std::string_view name, bool otherwise);
  // A list for config.json. The key has a flag for each layer, or the period after which one layer is a `no`.
  Json by_layer(std::string_view name, int64_t period, const Json& yes, const Json& no);

  // These add to `json`.
  void read_biases();
  void read_experts(const char* used_key, const char* width_key);
  void read_soft_cap(const char* name, double otherwise);
  void read_query_scalar(const GgufArchitecture& architecture);
  void read_windows(int64_t window, int64_t period);

  void refuse_unread_keys();

  const GgufFile& file;
  Json json;
  int64_t blocks = 0;  // the layers, and any after them that predict further tokens

 private:
  std::string prefix_;
  std::set<std::string> read_;
};

// What GgufArchitecture::write is given.
class GgufKeys {
 public:
  GgufKeys(GgufMetadata& metadata, std::string_view architecture)
      : metadata_(metadata), prefix_(std::string(architecture) + ".") {}

  void count(const char* name, int64_t value) { set(name, static_cast<uint32_t>(value)); }
  void real(const char* name, double value) { set(name, static_cast<float>(value)); }
  // A list of what `of_layer` gives.
  void list(const char* name, int64_t layers, const std::function<int64_t(int64_t layer)>& of_layer);
  void set(const char* name, GgufValue value) { metadata_.values[prefix_ + name] = std::move(value); }

 private:
  GgufMetadata& metadata_;
  std::string prefix_;
};

// False, 0 or 0.0.
bool is_unset(const GgufValue& value);
// 1e-5f as 1e-5, not 9.99999974e-6.
double as_written(float value);

}  // namespace temper
