#pragma once

#include <cstdint>
#include <string>

namespace temper {

// What the hub says about a file.
struct RemoteFile {
  std::string name;
  bool exists = false;
  std::string commit;  // for a file that does not exist, empty unless the hub vouches for its absence
  std::string etag;
  std::string hash;  // the ETag, or empty if that is no hash of the bytes
  int64_t size = 0;
};

}  // namespace temper
