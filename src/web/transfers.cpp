#include "web/transfers.h"

#include <sys/stat.h>

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "base/quote.h"
#include "base/strings.h"
#include "data/files/row_reader.h"
#include "hub/http.h"
#include "server/http/router.h"
#include "web/catalogue.h"

namespace temper::web {
namespace {

constexpr int64_t kTarBlock = 512;
constexpr size_t kMostTickets = 1000;

Path upload_path(const Workspace& workspace, const std::string& name) {
  workspace.path_of(name);  // by itself first, so that it cannot be absolute or empty
  return workspace.path_of(std::string(kUploadFolder) + "/" + name);
}

constexpr std::string_view kBatchPrefix = ".batch-";

Path batch_folder(const Workspace& workspace, const std::string& batch) {
  const std::optional<int64_t> number = parse_count(batch);
  if (!number) fail("batch: wanted a number, got {}", quote(batch));
  Path folder = workspace.path_of(kUploadFolder) / fmt::format("{}{}", kBatchPrefix, *number);
  if (fs::is_symlink(folder)) fail("{} is a symbolic link", folder);
  return folder;
}

// The batches of closed tabs, and the files that a killed server was receiving.
void remove_abandoned(const Path& folder) {
  const auto oldest = fs::file_time_type::clock::now() - kUnfinishedUploadLife;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(folder, ignored)) {
    const bool unfinished = entry.path().filename().native().starts_with(kBatchPrefix) ||
                            (AtomicFile::is_temporary(entry) && is_plain_file(entry));
    if (unfinished && entry.last_write_time(ignored) < oldest) fs::remove_all(entry, ignored);
  }
}

std::mutex naming_uploads;

void refuse_to_replace(const Path& path, const std::string& name) {
  if (fs::exists(path)) throw server::HttpError(409, fmt::format("{} exists already", quote(name)));
}

// Opened before the response begins, so that it stays the same file even if a run replaces it.
struct OpenFile {
  explicit OpenFile(Path name) : path(std::move(name)), file(open_to_read(path)) {
    if (fstat(fileno(file.get()), &status) != 0) fail("{}: cannot read", path);
  }

  void send(server::Exchange& exchange) const {
    std::vector<char> buffer(256 * kKiB);
    for (int64_t left = status.st_size; left > 0;) {
      const std::string_view part =
          read_chunk(file.get(), path, std::span(buffer).first(std::min<size_t>(left, buffer.size())));
      if (part.empty()) fail("{}: it became shorter while it was read", path);
      exchange.write(part);
      left -= std::ssize(part);
    }
  }

  Path path;
  File file;
  struct stat status{};
};

std::string tar_padding(int64_t bytes) { return std::string(round_up(bytes, kTarBlock) - bytes, '\0'); }

// POSIX's ustar header.
std::string tar_block(std::string_view name, char type, int64_t bytes, int64_t modified) {
  constexpr int64_t kMostOctal = (int64_t{1} << 33) - 1;
  std::string block(kTarBlock, '\0');
  const auto put = [&](size_t at, std::string_view text) { block.replace(at, text.size(), text); };
  put(0, name.substr(0, 100));
  for (const auto& [at, digits] : {std::pair{100, "0000644"}, {108, "0000000"}, {116, "0000000"}})
    put(at, digits);
  put(124, fmt::format("{:011o}", bytes > kMostOctal ? 0 : bytes));
  put(136, fmt::format("{:011o}", std::clamp<int64_t>(modified, 0, kMostOctal)));
  put(148, "        ");
  block[156] = type;
  put(257, "ustar");
  put(263, "00");
  put(148, fmt::format("{:07o}", std::accumulate(block.begin(), block.end(), 0, [](int sum, char c) {
                         return sum + static_cast<uint8_t>(c);
                       })));
  block[155] = '\0';
  return block;
}

// With a pax header before it, which takes names of any length and sizes from 8 GiB.
std::string tar_header(const std::string& name, const struct stat& status) {
  std::string records;
  for (const std::string& field : {" path=" + name + "\n", fmt::format(" size={}\n", status.st_size)}) {
    size_t length = field.size();  // which counts its own digits
    while (length != field.size() + std::to_string(length).size()) ++length;
    records += std::to_string(length) + field;
  }
  return tar_block("pax", 'x', std::ssize(records), 0) + records + tar_padding(std::ssize(records)) +
         tar_block(name, '0', status.st_size, status.st_mtime);
}

server::HttpResponse attachment(const std::string& name) {
  return {.content_type = "application/octet-stream",
          .headers = {{"Content-Disposition", "attachment; filename*=UTF-8''" + url_escape(name)},
                      {"Cache-Control", "no-store"}}};
}

}  // namespace

void receive_upload(const Workspace& workspace, const std::string& batch, const std::string& name,
                    server::Exchange& exchange) {
  const Path path =
      batch.empty() ? upload_path(workspace, name) : Workspace(batch_folder(workspace, batch)).path_of(name);
  if (!has_data_extension(path) && image_type(path).empty())
    fail("{}: wanted .jsonl, .json, .csv, .tsv, .parquet, .txt or .md, or a PNG, JPEG or WebP image",
         quote(name));
  refuse_to_replace(path, name);
  remove_abandoned(workspace.path_of(kUploadFolder));
  if (batch.empty()) remove_abandoned(path.parent_path());
  make_folders(path.parent_path());
  const int64_t bytes = parse_count(exchange.header("Content-Length").value_or("")).value_or(0);
  if (const uintmax_t room = fs::space(path.parent_path()).available;
      bytes <= kMaxUploadBytes && static_cast<uintmax_t>(bytes) > room) {
    throw server::HttpError(507, fmt::format("{} has {}, and the disk has room for {}", quote(name),
                                             format_bytes(bytes), format_bytes(static_cast<int64_t>(room))));
  }
  AtomicFile file(path);
  exchange.read_body_parts(kMaxUploadBytes, [&](std::string_view part) { file.write(part); });
  const std::scoped_lock lock(naming_uploads);
  refuse_to_replace(path, name);
  file.commit();
}

void finish_batch(const Workspace& workspace, const std::string& batch, const std::string& name,
                  int64_t files) {
  const Path folder = batch_folder(workspace, batch), path = upload_path(workspace, name);
  int64_t stored = 0;
  std::error_code absent;
  for (const auto& entry : fs::recursive_directory_iterator(folder, absent))
    stored += is_plain_file(entry) ? 1 : 0;
  if (stored == 0 || stored != files)
    fail("{}: {} of its {} files are here; upload it again", quote(name), stored, files);
  const std::scoped_lock lock(naming_uploads);
  refuse_to_replace(path, name);
  fs::rename(folder, path);
}

void remove_batch(const Workspace& workspace, const std::string& batch) {
  fs::remove_all(batch_folder(workspace, batch));
}

void send_image(const Path& file, server::Exchange& exchange) {
  const std::string type = image_type(file);
  if (type.empty() || !is_plain_file(file))
    throw server::HttpError(404, fmt::format("there is no image {}", quote(file.filename().string())));
  const OpenFile opened(file);
  exchange.begin_body(
      {.content_type = type,
       .headers = {{"Cache-Control", "no-store"}, {"Cross-Origin-Resource-Policy", "same-origin"}}},
      opened.status.st_size);
  opened.send(exchange);
}

void send_download(const Path& path, const std::string& title, server::Exchange& exchange) {
  if (!is_plain_folder(path)) {
    const OpenFile opened(path);
    exchange.begin_body(attachment(path.filename().string()), opened.status.st_size);
    return opened.send(exchange);
  }
  std::vector<std::pair<std::string, OpenFile>> members;
  int64_t bytes = 2 * kTarBlock;
  for (const Path& entry : listed_entries(path)) {
    if (!is_plain_file(entry)) continue;
    OpenFile opened(entry);
    std::string header = tar_header(title + "/" + entry.filename().string(), opened.status);
    bytes += std::ssize(header) + round_up(opened.status.st_size, kTarBlock);
    members.emplace_back(std::move(header), std::move(opened));
  }
  exchange.begin_body(attachment(title + ".tar"), bytes);
  for (const auto& [header, opened] : members) {
    exchange.write(header);
    opened.send(exchange);
    exchange.write(tar_padding(opened.status.st_size));
  }
  exchange.write(std::string(2 * kTarBlock, '\0'));
}

void Tickets::forget_old() {
  const auto oldest = std::chrono::steady_clock::now() - kTicketLife;
  std::erase_if(tickets_, [&](const auto& entry) { return entry.second.issued < oldest; });
}

std::string Tickets::issue(const std::string& name, const std::string& title) {
  const std::scoped_lock lock(mutex_);
  forget_old();
  if (tickets_.size() >= kMostTickets)
    throw server::HttpError(429, "too many downloads were asked for in a minute");
  return tickets_.emplace(server::random_token(), Ticket{name, title, std::chrono::steady_clock::now()})
      .first->first;
}

Tickets::Ticket Tickets::find(const std::string& token) {
  const std::scoped_lock lock(mutex_);
  forget_old();
  const auto found = tickets_.find(token);
  if (found == tickets_.end())
    throw server::HttpError(404, "this download's address has expired: ask for it again");
  return found->second;
}

}  // namespace temper::web
