#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "hub/cache.h"
#include "hub/http.h"
#include "hub/names.h"
#include "hub/settings.h"

namespace temper {

struct RemoteFile {
  std::string name;
  bool exists = false;
  std::string commit;  // for a file that does not exist, empty unless the hub vouches for its absence
  std::string etag;
  int64_t size = 0;
};

struct RemoteListing {
  std::string commit;
  std::vector<std::string> files;  // those at the top
};

// One model on the hub. Errors are clauses for the caller to put after the model's name.
class RemoteModel {
 public:
  RemoteModel(HubSettings settings, ModelId id);

  // Whether look_up tries again after a NetworkError. Downloads always do.
  void set_patient(bool patient) { patient_ = patient; }

  RemoteFile look_up(const std::string& revision, const std::string& file);
  RemoteListing list(const std::string& revision);

  // Completes `blob`, from wherever an earlier attempt stopped.
  void download(const RemoteFile& file, PartialBlob& blob);

  [[noreturn]] void fail_not_found() const;

 private:
  HttpRequest request_for(const std::string& revision, const std::string& file) const;
  HttpReply follow(HttpRequest request);
  HttpReply ask(const std::function<HttpRequest()>& make_request);
  void download_rest(const RemoteFile& file, PartialBlob& blob, const std::function<void()>& on_progress);
  void pause_after(const NetworkError& error, int failures) const;
  [[noreturn]] void fail_for(const HttpReply& reply, const std::string& file) const;
  std::string token_remedy() const;

  HubSettings settings_;
  ModelId id_;
  std::string origin_;
  HttpClient http_;
  bool patient_ = true;
};

}  // namespace temper
