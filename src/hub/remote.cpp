#include "hub/remote.h"

#include <algorithm>
#include <utility>

#include "base/json.h"
#include "base/log.h"
#include "base/stopwatch.h"
#include "base/strings.h"

namespace temper {
namespace {

constexpr int64_t kMaxListingBytes = 8 * kMiB;
constexpr int kMaxRedirects = 10;
constexpr int kMaxWholeDownloads = 2;  // of a file that arrives with the wrong hash
constexpr int kMaxFailures = 4;
constexpr int kMaxRequestedWaits = 5;
constexpr int64_t kMaxWaitS = 600;  // the hub counts requests in windows of five minutes

// The pauses between the attempts at one request.
class Backoff {
 public:
  explicit Backoff(const HubSettings& settings) : settings_(settings) {}

  // Waits for as long as the server asked, or else for twice as long as the last time. Throws a NetworkError
  // when it is time to give up.
  void wait_after(const NetworkError& error) {
    if (!error.wait_s) {
      if (++failures_ >= kMaxFailures) throw error;
      warn("{}; trying again", error.what());
      settings_.sleep(settings_.retry_delay * (1 << (failures_ - 1)));
      return;
    }
    if (*error.wait_s > kMaxWaitS) {
      throw NetworkError(fmt::format("{}; it asks for a wait of {} s, and the limit is {} s: try again later",
                                     error.what(), *error.wait_s, kMaxWaitS));
    }
    if (++requested_waits_ > kMaxRequestedWaits)
      throw NetworkError(
          fmt::format("{}, even after {} waits: try again later", error.what(), kMaxRequestedWaits));
    inform("{}; waiting {} s, as it asks (Ctrl-C stops)", error.what(), *error.wait_s);
    settings_.sleep(std::chrono::seconds(*error.wait_s + 1));  // the server may have rounded down
  }

  void reset() { failures_ = requested_waits_ = 0; }

 private:
  const HubSettings& settings_;
  int failures_ = 0;
  int requested_waits_ = 0;
};

// The hub answers for a large file with a redirect to its storage, and describes the file in that answer.
bool describes_file(const HttpReply& reply) {
  return !reply.header("x-linked-etag").empty() && !reply.header("x-linked-size").empty();
}

std::string first_header(const HttpReply& reply, const std::string& preferred, const std::string& other) {
  return reply.header(reply.headers.contains(preferred) ? preferred : other);
}

// A reply must hold the rest of the file that was looked up, or all of it from a server without ranges.
void check_range(const HttpReply& reply, const RemoteFile& file, int64_t first_byte) {
  if (reply.status == 206) {
    const std::string wanted = fmt::format("bytes {}-{}/{}", first_byte, file.size - 1, file.size);
    const std::string found = reply.header("content-range");
    if (found != wanted) fail("{}: wanted {}, but the server sends {:?}", file.name, wanted, found);
  } else if (const auto length = parse_count(reply.header("content-length")); length && length != file.size) {
    fail("{}: wanted {} bytes, but the server sends {}", file.name, file.size, *length);
  }
}

std::string progress_line(const RemoteFile& file, int64_t done, double bytes_per_s) {
  return fmt::format("downloading {}: {} of {}, {}/s, {} left", file.name, format_bytes(done),
                     format_bytes(file.size), format_bytes(static_cast<int64_t>(bytes_per_s)),
                     format_duration(static_cast<double>(file.size - done) / std::max(bytes_per_s, 1.0)));
}

}  // namespace

RemoteModel::RemoteModel(HubSettings settings, ModelId id, bool retries)
    : settings_(std::move(settings)),
      id_(std::move(id)),
      origin_(origin_of(settings_.endpoint).value()),
      retries_(retries) {}

// A request whose answer is short, so that a retry starts again from its first byte.
RemoteModel::Reply RemoteModel::ask(const std::function<HttpRequest()>& make_request) {
  for (Backoff backoff(settings_);;) {
    try {
      HttpRequest request = make_request();
      request.timeout_s = settings_.lookup_timeout_s;
      return follow(request);
    } catch (const NetworkError& error) {
      if (!retries_) throw;
      backoff.wait_after(error);
    }
  }
}

RemoteListing RemoteModel::list(const std::string& revision) {
  std::string body;
  const auto receive = [&](const HttpReply& /*reply*/, std::string_view bytes) {
    body += bytes;
    if (std::ssize(body) > kMaxListingBytes)
      fail("its list of files is over {}", format_bytes(kMaxListingBytes));
  };
  const Reply reply = ask([&] {
    body.clear();
    return HttpRequest{.url = fmt::format("{}/api/models/{}/{}/revision/{}", settings_.endpoint, id_.owner,
                                          id_.name, url_escape(revision)),
                       .receive = receive};
  });
  if (reply.status == 404 && reply.header("x-error-code").empty()) fail_not_found();
  if (!reply.succeeded()) fail_for(reply, "the list of files");

  const auto answer = parse_json<SortedJson>(body, "the list of files");
  const auto text_at = [](const SortedJson& object, const char* key) {
    return object.contains(key) && object[key].is_string() ? object[key].get<std::string>() : "";
  };
  RemoteListing listing{text_at(answer, "sha")};
  if (!is_commit(listing.commit) || !answer.contains("siblings"))
    fail("{} does not answer as a Hugging Face hub: expected a commit and a list of files", origin_);
  if (is_commit(revision) && listing.commit != revision)
    fail("wanted commit {}, but {} offers {}", revision, origin_, listing.commit);
  for (const SortedJson& entry : answer["siblings"]) {
    if (std::string name = text_at(entry, "rfilename"); is_plain_path(name))
      listing.files.push_back(std::move(name));
  }
  return listing;
}

RemoteFile RemoteModel::look_up(const std::string& revision, const std::string& file) {
  const Reply reply = ask([&] { return request_for(revision, file); });
  const std::string commit = reply.header("x-repo-commit");
  const std::string code = reply.header("x-error-code");
  if (reply.status == 404 && (code.empty() || code == "EntryNotFound"))
    return {.name = file, .commit = !code.empty() && is_commit(commit) ? commit : ""};
  if (reply.status != 200 && reply.redirect.empty()) fail_for(reply, file);

  if (!is_commit(commit)) {
    fail("{} does not answer as a Hugging Face hub: expected a commit in X-Repo-Commit, found {:?}", origin_,
         commit);
  }
  if (is_commit(revision) && commit != revision)
    fail("{}: wanted commit {}, but {} offers {}", file, revision, origin_, commit);
  const std::string etag_header = first_header(reply, "x-linked-etag", "etag");
  const auto etag = parse_etag(etag_header);
  if (!etag) fail("{}: expected a hash as its ETag, but {} sent {:?}", file, origin_, etag_header);
  const std::string size_header = first_header(reply, "x-linked-size", "content-length");
  const auto size = parse_count(size_header);
  if (!size) fail("{}: expected its size, but {} sent {:?}", file, origin_, size_header);
  // The storage's own ETag is a Xet hash, which only looks like a SHA-256.
  const bool hashed = is_hash(*etag) && *etag != reply.header("x-xet-hash") &&
                      (reply.headers.contains("x-linked-etag") || !reply.from_storage);
  return {.name = file,
          .exists = true,
          .commit = commit,
          .etag = *etag,
          .hash = hashed ? *etag : "",
          .size = *size};
}

void RemoteModel::download(const RemoteFile& file, PartialBlob& blob) {
  for (int whole_downloads = blob.size() == 0 ? 1 : 0;; ++whole_downloads) {
    complete(file, blob);
    if (blob.commit()) break;
    if (whole_downloads == kMaxWholeDownloads) {
      fail(
          "{} came damaged {} times: its hash is not the {} that {} states; try again later, or without the "
          "proxy or mirror if there is one",
          file.name, whole_downloads, file.etag, origin_);
    }
    warn("{} came damaged: its hash is not the one that the hub states; fetching it again", file.name);
  }
  show_progress(fmt::format("downloaded {} ({})", file.name, format_bytes(file.size)), true);
}

void RemoteModel::complete(const RemoteFile& file, PartialBlob& blob) {
  const int64_t start = blob.size();
  if (start > 0) inform("resuming {} from {}", file.name, format_bytes(start));
  const Stopwatch stopwatch;
  const auto on_progress = [&] {
    const double seconds = stopwatch.seconds();
    const auto received = static_cast<double>(std::max<int64_t>(blob.size() - start, 0));
    if (seconds > 0.5) show_progress(progress_line(file, blob.size(), received / seconds));
  };

  Backoff backoff(settings_);
  int64_t furthest = start;
  while (blob.size() < file.size) {
    try {
      download_rest(file, blob, on_progress);
    } catch (const NetworkError& error) {
      if (blob.size() > furthest) backoff.reset();
      furthest = std::max(furthest, blob.size());
      backoff.wait_after(NetworkError(
          fmt::format("{} stopped at {} of {} bytes: {}", file.name, blob.size(), file.size, error.what()),
          error.wait_s));
    }
  }
}

// Each attempt starts at the hub, because the signed address that it redirects to expires.
void RemoteModel::download_rest(const RemoteFile& file, PartialBlob& blob,
                                const std::function<void()>& on_progress) {
  HttpRequest request = request_for(file.commit, file.name);
  request.timeout_s = settings_.download_timeout_s;
  request.first_byte = blob.size();
  bool started = false;
  request.receive = [&](const HttpReply& reply, std::string_view bytes) {
    if (!std::exchange(started, true)) {
      check_range(reply, file, blob.size());
      if (reply.status == 200) blob.clear();
    }
    if (std::ssize(bytes) > file.size - blob.size()) {
      blob.clear();
      fail("{}: wanted {} bytes, but the server sends more", file.name, file.size);
    }
    blob.append(bytes);
    on_progress();
  };
  const Reply reply = follow(request);
  if (!reply.succeeded()) fail_for(reply, file.name);
  if (blob.size() < file.size) throw NetworkError("the server ended it early");
}

void RemoteModel::read_start(const RemoteFile& file, int64_t count, std::string& bytes) {
  struct Enough : std::exception {};  // from a server that sends more than the range
  for (Backoff backoff(settings_); std::ssize(bytes) < count;) {
    HttpRequest request = request_for(file.commit, file.name);
    request.timeout_s = settings_.download_timeout_s;
    request.first_byte = std::ssize(bytes);
    request.last_byte = count - 1;
    bool started = false;
    request.receive = [&](const HttpReply& reply, std::string_view more) {
      if (!std::exchange(started, true)) {
        const std::string range = reply.header("content-range");
        if (reply.status == 200) bytes.clear();
        if (reply.status == 206 && !range.starts_with(fmt::format("bytes {}-", bytes.size())))
          fail("{}: wanted bytes from {}, but the server sends {:?}", file.name, bytes.size(), range);
      }
      bytes += more;
      if (std::ssize(bytes) > count) throw Enough();
    };
    try {
      if (const Reply reply = follow(request); !reply.succeeded()) fail_for(reply, file.name);
      if (std::ssize(bytes) < count) throw NetworkError(file.name + ": the server ended it early");
    } catch (const Enough&) {
      return;
    } catch (const NetworkError& error) {
      backoff.wait_after(error);
    }
  }
}

HttpRequest RemoteModel::request_for(const std::string& revision, const std::string& file) const {
  std::string url =
      fmt::format("{}/{}/{}/resolve/{}", settings_.endpoint, id_.owner, id_.name, url_escape(revision));
  for (const Path& part : Path(file)) url += "/" + url_escape(part.string());
  return {.url = url};
}

// The hub answers 401 to a token that has expired, even about a public model.
HttpReply RemoteModel::send(HttpRequest request, const std::string& origin) {
  HttpReply reply = http_.send(request);
  if (reply.status == 401 && !request.token.empty()) {
    token_refused_ = true;
    request.token.clear();
    reply = http_.send(request);
  }
  if (reply.status == 429) {
    const bool anonymous = request.token.empty() && origin == origin_;
    throw NetworkError(fmt::format("{} limits the rate of requests (HTTP 429{})", origin,
                                   anonymous ? "; the limit is higher after `hf auth login`" : ""),
                       requested_wait_s(reply));
  }
  if (reply.status == 408 || reply.status >= 500)
    throw NetworkError(fmt::format("{} is busy or down (HTTP {})", origin, reply.status),
                       requested_wait_s(reply));
  return reply;
}

// The last reply of a chain of redirects, with what the earlier ones said about the file.
RemoteModel::Reply RemoteModel::follow(HttpRequest request) {
  std::map<std::string, std::string> about_file;
  std::string origin = origin_;
  bool left_hub = false;
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    request.token = left_hub || token_refused_ ? "" : settings_.token;
    Reply reply{send(request, origin)};
    if (token_refused_ && reply.status < 400 && !std::exchange(quiet_, true))
      warn("{}, so it is not sent; {}", token_refusal(), token_remedy());
    reply.from_storage = hop > 0 && !reply.headers.contains("x-repo-commit");
    for (const char* name : {"x-repo-commit", "x-linked-etag", "x-linked-size"}) {
      if (reply.headers.contains(name)) about_file.emplace(name, reply.header(name));
    }
    for (const auto& [name, value] : about_file) reply.headers[name] = value;
    if (reply.redirect.empty() || (!request.receive && describes_file(reply))) return reply;

    const auto next = origin_of(reply.redirect);
    if (!next || (origin.starts_with("https:") && !next->starts_with("https:")))
      fail("{} redirects to an address that is not HTTPS", origin);
    left_hub |= *next != origin_;
    origin = *next;
    request.url = reply.redirect;
  }
  fail("{} redirects more than {} times", origin_, kMaxRedirects);
}

std::string RemoteModel::token_refusal() const {
  return fmt::format("{} does not accept your token ({}), which may have expired", origin_,
                     settings_.token_variable.empty() ? "the stored one" : settings_.token_variable);
}

// A variable takes precedence over what `hf auth login` stores.
std::string RemoteModel::token_remedy() const {
  if (settings_.token.empty()) return "set HF_TOKEN to an access token, or run `hf auth login`";
  if (!token_refused_) return "check that your token (HF_TOKEN, or the stored one) may read it";
  if (settings_.token_variable.empty()) return "run `hf auth login`";
  return fmt::format("set {} to a valid token, or unset it and run `hf auth login`",
                     settings_.token_variable);
}

void RemoteModel::fail_not_found() const {
  const char* revision = id_.revision == "main" ? "" : " or revision";
  if (token_refused_) {
    fail(ErrorCode::kNotFound, "{}, and without it shows no such model{}; check the spelling, and {}",
         token_refusal(), revision, token_remedy());
  }
  fail(ErrorCode::kNotFound,
       "no such folder, and {} shows no such model{}; check the spelling, and if it is private, {}", origin_,
       revision, token_remedy());
}

// The server's own text is never shown: it may quote the request.
void RemoteModel::fail_for(const HttpReply& reply, const std::string& file) const {
  const std::string code = reply.header("x-error-code");
  if (code == "RevisionNotFound") fail("{} has no branch, tag or commit {:?} of it", origin_, id_.revision);
  if (token_refused_ && (code == "GatedRepo" || reply.status == 403))
    fail("{}, and this model needs one; {}", token_refusal(), token_remedy());
  if (code == "GatedRepo") {
    fail("this model is gated: ask for access at {}/{}/{}, then {}", origin_, id_.owner, id_.name,
         token_remedy());
  }
  // To keep private models secret, the hub answers 401 for those that do not exist as well.
  if (code == "RepoNotFound" || reply.status == 401) fail_not_found();
  if (reply.status == 403)
    fail("{}: access is refused (HTTP 403); check the model's name, and {}", file, token_remedy());
  fail("{}: expected the file, but the server answers HTTP {}", file, reply.status);
}

}  // namespace temper
