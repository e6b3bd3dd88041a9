#include "server/engine_loop.h"

#include <chrono>
#include <utility>

namespace temper::server {

struct EngineLoop::Mailbox {
  void end_with(const HttpError& reason) {
    failure = reason;
    unwanted = true;
    changed.notify_one();
  }

  std::vector<GenerationRequest> requests;  // until the engine has them
  std::vector<Update> updates;              // about one for each token
  std::optional<HttpError> failure;
  bool unwanted = false;
  std::condition_variable changed;
};

EngineLoop::Job::Job(EngineLoop& loop, std::vector<GenerationRequest> choices)
    : loop_(loop), unfinished_(choices.size()), mailbox_(std::make_shared<Mailbox>()) {
  const int64_t capacity = loop.engine_.limits().streams + loop.limits_.waiting;
  if (std::ssize(choices) > capacity) {
    throw HttpError(400,
                    fmt::format("the request asks for {} choices, but the server holds {} at one time",
                                choices.size(), capacity),
                    "invalid_value", "n");
  }
  const std::scoped_lock lock(loop.mutex_);
  if (loop.closed_) throw HttpError(*loop.closed_);
  if (const int64_t held = loop.load_.running + loop.load_.waiting; held + std::ssize(choices) > capacity) {
    throw HttpError(
        429, fmt::format("the queue is full: {} of its {} places are taken; try again soon", held, capacity),
        "queue_full");
  }
  loop.load_.waiting += std::ssize(choices);
  mailbox_->requests = std::move(choices);
  loop.new_jobs_.push_back(mailbox_);
  loop.job_came_.notify_one();
}

EngineLoop::Job::~Job() {
  const std::scoped_lock lock(loop_.mutex_);
  mailbox_->unwanted = true;
}

void EngineLoop::Job::follow(Exchange& exchange, const std::function<void(Update&)>& use) {
  while (unfinished_ > 0) {
    exchange.check_connected();
    for (Update& update : take_updates()) use(update);
  }
}

std::vector<EngineLoop::Update> EngineLoop::Job::take_updates() {
  constexpr std::chrono::milliseconds kClientCheckPeriod{50};  // how soon a client that has left is noticed
  std::unique_lock lock(loop_.mutex_);
  mailbox_->changed.wait_for(lock, kClientCheckPeriod,
                             [&] { return mailbox_->failure || !mailbox_->updates.empty(); });
  if (mailbox_->failure) throw HttpError(*mailbox_->failure);
  for (const Update& update : mailbox_->updates) unfinished_ -= update.event.ending ? 1 : 0;
  return std::exchange(mailbox_->updates, {});
}

Load EngineLoop::load() const {
  const std::scoped_lock lock(mutex_);
  return load_;
}

void EngineLoop::run(const std::function<bool()>& should_stop) {
  try {
    while (!should_stop()) {
      admit_jobs();
      if (!engine_.idle()) deliver(engine_.step());
    }
  } catch (const std::exception& error) {
    close({500, fmt::format("the engine has failed, and the server is stopping: {}", error.what()),
           "engine_failed"});
    throw;
  }
  close({503, "the server is stopping", "shutting_down"});
}

void EngineLoop::admit_jobs() {
  std::unique_lock lock(mutex_);
  if (choices_.empty())
    job_came_.wait_for(lock, std::chrono::milliseconds(100), [&] { return !new_jobs_.empty(); });
  for (const std::shared_ptr<Mailbox>& mailbox : new_jobs_) {
    size_t index = 0;
    for (GenerationRequest& request : std::exchange(mailbox->requests, {}))
      choices_[engine_.add(std::move(request))] = {mailbox, index++};
  }
  new_jobs_.clear();
  std::erase_if(choices_, [&](const auto& entry) {
    if (entry.second.mailbox->unwanted) engine_.cancel(entry.first);
    return entry.second.mailbox->unwanted;
  });
  count_load();
}

void EngineLoop::deliver(std::vector<GenerationEvent> events) {
  const std::scoped_lock lock(mutex_);
  for (GenerationEvent& event : events) {
    Choice& choice = choices_.at(event.request);
    load_.generated_tokens +=
        event.counts.generated - std::exchange(choice.generated, event.counts.generated);
    const std::shared_ptr<Mailbox> mailbox = choice.mailbox;
    const size_t index = choice.index;
    if (event.ending) choices_.erase(event.request);
    if (event.ending == Ending::kNotFinite) {
      mailbox->end_with({500, kNotFiniteMessage, "not_finite"});
    } else if (std::ssize(mailbox->updates) >= limits_.unread_tokens) {
      mailbox->end_with({408,
                         fmt::format("the client fell {} tokens behind in reading", limits_.unread_tokens),
                         "slow_client"});
    } else {
      mailbox->updates.push_back({index, std::move(event)});
      mailbox->changed.notify_one();
    }
  }
  count_load();
}

void EngineLoop::close(const HttpError& reason) {
  const std::scoped_lock lock(mutex_);
  closed_ = reason;
  for (const std::shared_ptr<Mailbox>& mailbox : new_jobs_) mailbox->end_with(reason);
  for (const auto& [id, choice] : choices_) choice.mailbox->end_with(reason);
}

void EngineLoop::count_load() {
  load_.running = engine_.running();
  load_.waiting = engine_.waiting();
  for (const std::shared_ptr<Mailbox>& mailbox : new_jobs_) load_.waiting += std::ssize(mailbox->requests);
}

}  // namespace temper::server
