#pragma once

#include <chrono>
#include <map>
#include <mutex>
#include <string>

#include "server/http/server.h"
#include "web/workspace.h"

// Files to and from the browser. None is ever whole in memory.
namespace temper::web {

constexpr int64_t kMaxUploadBytes = 16 * kGiB;
constexpr std::chrono::minutes kTicketLife{1};
constexpr std::chrono::hours kUnfinishedUploadLife{24};

// Stores the body as `name` in the folder of uploads, whole or not at all. It replaces nothing.
// Part of a dataset could be taken for the whole, so the files of a folder go to a hidden batch instead,
// whose number the page chooses. `batch` is empty for a file by itself.
void receive_upload(const Workspace& workspace, const std::string& batch, const std::string& name,
                    server::Exchange& exchange);
// Renames a batch to the upload `name`, if it has `files` files.
void finish_batch(const Workspace& workspace, const std::string& batch, const std::string& name,
                  int64_t files);
void remove_batch(const Workspace& workspace, const std::string& batch);

void send_image(const Path& file, server::Exchange& exchange);
// A file as it is, or the files at the top of a folder as a tar archive of a folder called `title`.
void send_download(const Path& path, const std::string& title, server::Exchange& exchange);

// A browser cannot send a key or a token when it follows a link, so a download has a secret address.
class Tickets {
 public:
  struct Ticket {
    std::string name, title;
    std::chrono::steady_clock::time_point issued;
  };

  std::string issue(const std::string& name, const std::string& title);
  Ticket find(const std::string& token);

 private:
  void forget_old();

  std::mutex mutex_;
  std::map<std::string, Ticket> tickets_;
};

}  // namespace temper::web
