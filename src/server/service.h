#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "server/engine_loop.h"
#include "server/request.h"
#include "text/chat/codec.h"

namespace temper::server {

// What a request's "model" may name.
struct ServedModel {
  std::string name;
  std::optional<size_t> adapter;  // as in GenerationRequest
  std::shared_ptr<const TextCodec> codec;
  SamplingSettings sampling;  // for requests that do not state their own
};

// What every API shares: the models, and the way from a request to the engine's choices. An API adds only its
// parser and the form of its answers. Safe from any thread; refusals are HttpErrors.
class Service {
 public:
  Service() = default;  // has no model, and refuses every request for one
  // The first model answers a request that names none. The loop must outlive the service's use.
  Service(EngineLoop& loop, std::vector<ServedModel> models) : loop_(&loop), models_(std::move(models)) {}

  const std::vector<ServedModel>& models() const { return models_; }
  const ServedModel& find_model(const std::string& name) const;
  Load load() const { return loop_ != nullptr ? loop_->load() : Load(); }
  int64_t context() const { return loop_->engine().limits().context; }

  // Reads the exchange's body into `request` with `parse`, checks it against its model, and queues its
  // choices.
  EngineLoop::Job submit(Exchange& exchange, const std::function<ApiRequest(std::string_view)>& parse,
                         ApiRequest& request) const;

 private:
  void require_model() const;
  GenerationRequest checked_choice(const ApiRequest& request, size_t prompt) const;
  std::vector<GenerationRequest> choices_of(const ApiRequest& request) const;

  EngineLoop* loop_ = nullptr;
  std::vector<ServedModel> models_;
  mutable std::mutex large_bodies_;
};

}  // namespace temper::server
