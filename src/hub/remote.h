#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "hub/http.h"
#include "hub/names.h"
#include "hub/partial_blob.h"
#include "hub/settings.h"

namespace temper {

struct RemoteListing {
  std::string commit;
  std::vector<std::string> files;  // those whose paths are plain
};

// One model on the hub. Errors are clauses for the caller to put after the model's name.
class RemoteModel {
 public:
  // `retries` is whether look_up and list try again after a NetworkError. Downloads always do.
  RemoteModel(HubSettings settings, ModelId id, bool retries);

  // Suppresses the warning about a refused token, where the download that follows will give it.
  void set_quiet() { quiet_ = true; }

  RemoteFile look_up(const std::string& revision, const std::string& file);
  RemoteListing list(const std::string& revision);

  // Completes and commits `blob`, from wherever an earlier attempt stopped.
  void download(const RemoteFile& file, PartialBlob& blob);
  // Extends `bytes`, the start of the file, to at least `count`.
  void read_start(const RemoteFile& file, int64_t count, std::string& bytes);

  [[noreturn]] void fail_not_found() const;

 private:
  struct Reply : HttpReply {
    bool from_storage = false;  // after a redirect, and not itself a hub's
  };

  HttpRequest request_for(const std::string& revision, const std::string& file) const;
  HttpReply send(HttpRequest request, const std::string& origin);
  Reply follow(HttpRequest request);
  Reply ask(const std::function<HttpRequest()>& make_request);
  void complete(const RemoteFile& file, PartialBlob& blob);
  void download_rest(const RemoteFile& file, PartialBlob& blob, const std::function<void()>& on_progress);
  [[noreturn]] void fail_for(const HttpReply& reply, const std::string& file) const;
  std::string token_refusal() const;
  std::string token_remedy() const;

  HubSettings settings_;
  ModelId id_;
  std::string origin_;
  HttpClient http_;
  bool retries_;
  bool quiet_ = false;
  bool token_refused_ = false;
};

}  // namespace temper
