#include "web/chat.h"

#include <curl/curl.h>

#include <atomic>

#include "base/error.h"
#include "base/quote.h"
#include "checkpoints/adapter.h"
#include "run/run_record.h"
#include "server/api_request.h"
#include "server/router.h"
#include "web/live_files.h"

namespace temper::web {
namespace {

constexpr const char* kUnloaded =
    "the model was unloaded to make room for other work; send the message again";

// One request to our own child. A stream is passed on as it comes, and anything else whole.
class Relay {
 public:
  Relay(server::Exchange& exchange, const CancelCheck& cancel_check)
      : exchange_(exchange), cancel_check_(cancel_check) {}

  // False if the child did not answer in full.
  bool post(const std::string& url, const std::string& key, const std::string& body) {
    if (!curl_) throw std::bad_alloc();
    const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(
        curl_slist_append(nullptr, ("Authorization: Bearer " + key).c_str()), curl_slist_free_all);
    const auto set = [&](CURLoption option, auto value) { curl_easy_setopt(curl_.get(), option, value); };
    set(CURLOPT_URL, url.c_str());
    set(CURLOPT_PROXY, "");
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_HTTPHEADER, headers.get());
    set(CURLOPT_POSTFIELDSIZE, static_cast<long>(body.size()));
    set(CURLOPT_POSTFIELDS, body.data());
    set(CURLOPT_WRITEDATA, this);
    set(
        CURLOPT_WRITEFUNCTION, +[](char* bytes, size_t, size_t count, void* self) -> size_t {
          return static_cast<Relay*>(self)->attempt({bytes, count}) ? count : 0;
        });
    set(CURLOPT_NOPROGRESS, 0L);
    set(CURLOPT_XFERINFODATA, this);
    set(
        CURLOPT_XFERINFOFUNCTION, +[](void* self, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
          return static_cast<Relay*>(self)->attempt({}) ? 0 : 1;
        });
    const CURLcode code = curl_easy_perform(curl_.get());
    if (thrown_) std::rethrow_exception(thrown_);
    if (code != CURLE_OK) return false;
    long status = 0;
    curl_easy_getinfo(curl_.get(), CURLINFO_RESPONSE_CODE, &status);
    if (!streaming_) exchange_.respond({.status = static_cast<int>(status), .body = whole_});
    return true;
  }

 private:
  // No exception may pass through libcurl.
  bool attempt(std::string_view bytes) {
    try {
      cancel_check_();
      if (!streaming_ && whole_.empty() &&
          bytes.starts_with('d')) {  // "data: ", where JSON would have a brace
        exchange_.begin_stream("text/event-stream");
        streaming_ = true;
      }
      if (streaming_) {
        exchange_.write(bytes);
      } else {
        whole_ += bytes;
      }
    } catch (...) {
      thrown_ = std::current_exception();
    }
    return !thrown_;
  }

  server::Exchange& exchange_;
  const CancelCheck& cancel_check_;
  std::unique_ptr<CURL, void (*)(CURL*)> curl_{curl_easy_init(), curl_easy_cleanup};
  bool streaming_ = false;
  std::string whole_;
  std::exception_ptr thrown_;
};

}  // namespace

struct ChatHost::Session {
  Session(const Command& command, std::string identity, std::string device)
      : identity(std::move(identity)), device(std::move(device)), key(command.api_key), child(command) {}

  // Its address, once the model is loaded.
  std::string await_url(const CancelCheck& cancel_check) {
    while (!reading.try_lock_for(std::chrono::milliseconds(100))) cancel_check();
    const std::scoped_lock lock(std::adopt_lock, reading);
    if (url.empty()) url = text_at(child.read_message(cancel_check).value_or(Json::object()), "url");
    if (url.empty()) explain_end();
    return url;
  }

  [[noreturn]] void explain_end() const {
    if (unloaded) throw server::HttpError(503, kUnloaded);
    if (url.empty()) child.check_status();
    throw server::HttpError(502, "the model's process has ended; send the message again");
  }

  void end() {
    unloaded = true;
    child.kill();
  }

  const std::string identity, device, key;
  Child child;
  std::atomic<bool> unloaded = false;
  std::timed_mutex reading;
  std::string url;
};

std::shared_ptr<ChatHost::Session> ChatHost::session_for(const std::string& run, const std::string& adapter,
                                                         const std::string& device) {
  const std::string tune = tune_name(run, adapter);
  const Path weights = workspace_.path_of(run) / kAdapterWeightsFile;
  if (!is_plain_file(weights))
    fail("{} has no adapter yet: it gets one when it finishes or is stopped", quote(run));
  const std::string identity =
      fmt::format("{} {} {}", tune, device,
                  static_cast<int64_t>(std::filesystem::last_write_time(weights).time_since_epoch().count()));
  const std::scoped_lock lock(mutex_);
  last_use_ = std::chrono::steady_clock::now();
  if (session_ && session_->identity == identity && !session_->child.has_ended()) return session_;
  Arguments arguments = prompt_arguments(workspace_, record_at(workspace_.path_of(run) / kRunRecordFile));
  arguments.insert(arguments.begin(),
                   {"serve", workspace_.model(tune), "--port=0", "--streams=2", "--for-page"});
  Command command = command_(std::move(arguments), device);
  command.api_key = server::random_token();
  if (session_) session_->end();
  session_ = std::make_shared<Session>(command, identity, device);
  return session_;
}

void ChatHost::relay(const std::string& run, const std::string& adapter, const std::string& device,
                     const std::string& route, server::Exchange& exchange, const CancelCheck& cancel_check) {
  const std::string body = exchange.read_body(server::kMaxBodyBytes);
  const std::shared_ptr<Session> session = session_for(run, adapter, device);
  if (!Relay(exchange, cancel_check).post(session->await_url(cancel_check) + route, session->key, body))
    session->explain_end();
}

void ChatHost::unload(const std::string& device) {
  const std::scoped_lock lock(mutex_);
  if (session_ && (device.empty() || device == session_->device)) std::exchange(session_, nullptr)->end();
}

void ChatHost::unload_if_idle() {
  const std::scoped_lock lock(mutex_);
  const auto now = std::chrono::steady_clock::now();
  if (session_.use_count() > 1) last_use_ = now;
  if (now - last_use_ > kChatIdleTime) session_.reset();
}

}  // namespace temper::web
