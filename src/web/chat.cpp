#include "web/chat.h"

#include <atomic>

#include "base/error.h"
#include "base/quote.h"
#include "checkpoints/adapter.h"
#include "hub/http.h"
#include "run/run_files.h"
#include "server/http/router.h"
#include "server/request.h"
#include "web/live_files.h"

namespace temper::web {
namespace {

constexpr const char* kUnloaded =
    "the model was unloaded to make room for other work; send the message again";

// Sends `request` to our own child. A stream is passed on as it comes, and any other answer whole.
void pass_on(HttpRequest request, server::Exchange& exchange) {
  constexpr const char* kStream = "text/event-stream";
  bool streaming = false;
  std::string whole;
  request.receive = [&](const HttpReply& reply, std::string_view bytes) {
    if (reply.header("content-type") != kStream) {
      whole += bytes;
      return;
    }
    if (!std::exchange(streaming, true)) exchange.begin_stream(kStream);
    exchange.write(bytes);
  };
  const int status = HttpClient().send(request).status;
  if (!streaming) exchange.respond({.status = status, .body = whole});
}

}  // namespace

struct ChatHost::Session {
  Session(const Command& command, std::string identity, std::string device)
      : identity(std::move(identity)), device(std::move(device)), key(command.api_key), child(command) {}

  // The child's address, once the model is loaded.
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
                  static_cast<int64_t>(fs::last_write_time(weights).time_since_epoch().count()));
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
  const std::string url = session->await_url(cancel_check) + route;
  try {
    pass_on({.url = url, .token = session->key, .body = body, .local = true, .cancel_check = cancel_check},
            exchange);
  } catch (const NetworkError&) {
    session->explain_end();
  }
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
