#pragma once

#include <string>
#include <vector>

#include "base/non_copyable.h"
#include "base/temporaries.h"

namespace temper {

// A hidden folder inside `destination`, in which files are made and tried. Unless commit() is called, nothing
// is left of it, nor of the folders that had to be made for it. The constructor removes the staging folders
// of killed exports.
class Staging : NonCopyable {
 public:
  explicit Staging(const Path& destination);
  ~Staging();

  const Path& folder() const { return temporary_.path; }

  // Empties the folder, for another try.
  void clear() const;
  // Removes the entries `replaced` of the destination and moves everything there, `last` at the end. While
  // that one is missing, no reader takes the others for a whole model.
  void commit(const std::vector<std::string>& replaced, const std::string& last) const;

 private:
  Path destination_;
  Temporary temporary_{};
  std::vector<Path> made_;  // the innermost first
};

// The names of a folder's entries, sorted.
std::vector<std::string> names_in(const Path& folder);

}  // namespace temper
