#pragma once

#include <optional>
#include <string>
#include <vector>

namespace temper::gpu {

// A vendor's library, opened at run time. It stays loaded: vendors' runtimes do not survive being closed.
class SharedLibrary {
 public:
  // A path, or a bare name for the system's loader to find. On failure, `problem` gets the loader's message.
  static std::optional<SharedLibrary> open(const std::string& name, std::string* problem = nullptr);

  const std::string& name() const { return name_; }

  // Converts to a pointer to any function.
  struct Symbol {
    void* address;
    template <class Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
  };

  // Throws an Error if the library lacks the symbol.
  Symbol operator[](const char* symbol) const;

  // Where the loader found the file that defines `symbol`.
  std::string path_of(const char* symbol) const;

 private:
  SharedLibrary(std::string name, void* handle) : name_(std::move(name)), handle_(handle) {}

  std::string name_;
  void* handle_;
};

// The `chosen` file, or else the first of `copies` that loads: never two, whose own libraries would mix.
// Throws an Error that says why there is none.
SharedLibrary open_one_copy(const std::optional<std::string>& chosen, const std::vector<std::string>& copies);

// A library's version as one number: 91400 is "9.14.0".
std::string dotted_version(size_t version);

// The paths that match a shell pattern, the last in alphabetical order first.
std::vector<std::string> matching_paths(const std::string& pattern);

// Where packages may be installed, as shell patterns: the active Python and conda environments, then `usual`,
// the user's own folder and the parents of the PATH.
std::vector<std::string> installation_prefixes(const std::vector<std::string>& usual);

}  // namespace temper::gpu
