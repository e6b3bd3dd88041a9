#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/files.h"
#include "formats/safetensors.h"

// GGUF files. Shapes here are row-major, as everywhere in Temper: a file lists them the other way round.
// docs/gguf.md gives the limits.
namespace temper {

// A value is written as the GGUF type of the same size, which llama.cpp insists on: counts and ids are
// uint32_t. On reading, u8 and u16 become uint32_t, other integers int64_t, f64 float, and arrays of any
// integers or of booleans std::vector<int32_t>. What fits none of these is std::monostate.
using GgufValue = std::variant<std::monostate, bool, uint32_t, int64_t, float, std::string,
                               std::vector<int32_t>, std::vector<float>, std::vector<std::string>>;

struct GgufMetadata {
  // T is one of GgufValue's types; integers are read with whole_number(). Null for a key that is not there.
  // A value of another type is an Error that names the key, which the caller prefixes with the file.
  template <class T>
  const T* find(const std::string& key) const {
    const auto entry = values.find(key);
    if (entry == values.end()) return nullptr;
    if (!std::holds_alternative<T>(entry->second)) refuse(key, T());
    return &std::get<T>(entry->second);
  }

  // As find(), for a key that must be there.
  template <class T>
  const T& at(const std::string& key) const {
    const T* value = find<T>(key);
    if (value == nullptr) refuse(key, T());
    return *value;
  }

  std::optional<int64_t> whole_number(const std::string& key) const;
  // Empty for a key that is not there.
  std::string text(const std::string& key) const { return values.contains(key) ? at<std::string>(key) : ""; }

  // An Error that says what `key` holds, and that a value of the type of `wanted` was expected.
  [[noreturn]] void refuse(const std::string& key, const GgufValue& wanted) const;

  std::map<std::string, GgufValue> values;
};

struct GgufFile {
  GgufMetadata metadata;
  TensorMap tensors;  // mapped, and release_pages() applies; F32, F16, BF16, or matrices of GGUF's DTypes
};

// Whether this is a file, not a folder, and either its name or its first bytes say GGUF.
bool is_gguf_file(const Path& path);

// All parts of a split model (NAME-00001-of-00003.gguf), given any one; otherwise just `file`.
std::vector<Path> gguf_parts(const Path& file);

// Whether a file of this name would be a model or a split model's first part. Vision projectors are neither.
bool names_gguf_model(const Path& file);

// The GGUF files in a folder for which names_gguf_model() holds, sorted by name.
std::vector<Path> gguf_models_in(const Path& folder);

// Reads the tensors of every part. A type that Temper lacks is an Error that names it and the tensor.
GgufFile read_gguf(const Path& file);

// Does not check the tensors' types, so it reads any GGUF file.
GgufMetadata read_gguf_metadata(const Path& file);

// Refuses what read_gguf() would refuse of one part, given only its `start`. Before the tensors are looked
// at, `check`, if there is one, may refuse the metadata. False if the header goes on past `start`.
bool check_gguf_header(const std::string& name, std::string_view start, int64_t file_size,
                       const std::function<void(const GgufMetadata&)>& check);

struct GgufTensorInfo {
  std::string name;
  DType type;
  std::vector<int64_t> shape;
};

// Writes the header at once and then one tensor at a time, under a temporary name until commit().
class GgufWriter {
 public:
  GgufWriter(const Path& file, const GgufMetadata& metadata, std::vector<GgufTensorInfo> tensors);

  void write(const HostTensor& tensor);  // the next of `tensors`, of the type and shape given there
  void commit();                         // after the last tensor

 private:
  AtomicFile file_;
  std::vector<GgufTensorInfo> tensors_;
  size_t written_ = 0;
};

// Ollama's own converter wrote some keys under other names, left some out and got some wrong. Ollama mends
// its files as it loads them (llama/compat in its source), and so does Temper.

// Gemma 3 is the one architecture for which mend_ollama_gguf() needs the tensors' shapes.
bool is_gemma3(const GgufMetadata& metadata);

// Leaves a file of llama.cpp's converter as it is. Only the tensors' names and shapes are looked at.
void mend_ollama_gguf(GgufFile& file);

}  // namespace temper
