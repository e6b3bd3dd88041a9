// The scheduler: which requests run, and what goes into each pass.

#include "infer/text/engine.h"

#include <algorithm>
#include <array>
#include <list>
#include <numeric>

#include "infer/text/answer.h"
#include "infer/text/cached_passes.h"
#include "infer/text/kv_ranges.h"
#include "infer/text/sampler.h"
#include "infer/text/sequence_slots.h"

namespace temper {
namespace {

// Running answers wait for one chunk of prompts between their tokens. These chunks are the smallest that
// still keep the device busy.
constexpr int64_t kSharedChunkOnCpu = 64;
constexpr int64_t kSharedChunkOnGpu = 512;
constexpr int64_t kMostHeadroom = 256;

}  // namespace

class Engine::Parts {
 public:
  struct Sequence {
    Sequence(RequestId id, GenerationRequest request, const TextCodec* codec, int64_t context)
        : answer(id, std::move(request), codec, context) {}

    Answer answer;
    KvRange* range = nullptr;  // null while it waits, like the slot
    SequenceSlot* slot = nullptr;
    size_t stream = 0;   // its row of the sampler, while it runs
    int64_t branch = 0;  // the length of what its prompt shares with another's
    int64_t last_pass = 0;

    int64_t length() const { return std::ssize(answer.tokens()); }
    // The tokens that have no keys yet. With one, the sequence is decoding; with more, it is in prefill.
    int64_t pending() const { return length() - std::ssize(range->tokens); }
    std::optional<size_t> adapter() const { return answer.request().adapter; }
  };

  using Sequences = std::list<Sequence>;

  // Some of a sequence's pending tokens.
  struct Piece {
    Sequences::iterator sequence;
    int64_t tokens = 0;
  };

  Parts(Decoder& model, const TextCodec* codec, const EngineLimits& limits)
      : model(model),
        codec(codec),
        limits(limits),
        ranges(limits.cache_tokens,
               std::clamp<int64_t>(limits.cache_tokens / limits.streams / 2, 1, kMostHeadroom),
               [this](int64_t from, int64_t to, int64_t count) {
                 passes_.cache().copy_tokens(SequenceCache::Rows::kAll, from, to, count, this->limits.chunk);
               }),
        passes_(model, limits),
        slots_(passes_.cache(), limits.slots(), limits.chunk),
        sampler_(model.backend(), model.config().vocabulary, limits),
        free_streams_(limits.streams) {
    std::iota(free_streams_.begin(), free_streams_.end(), size_t{0});
    model.backend().prepare([&] { sampler_.dry_run(passes_.dry_run()); });
  }

  // Prompts and answers take turns.
  std::vector<GenerationEvent> step() {
    make_room();
    const bool answering =
        std::any_of(running.begin(), running.end(), [](const Sequence& each) { return each.pending() == 1; });
    std::vector<Piece> pieces;
    if (!answering || !read_prompts_last_) pieces = next_prompts(answering ? shared_chunk() : limits.chunk);
    read_prompts_last_ = !pieces.empty();
    if (pieces.empty()) pieces = next_answers();
    return pieces.empty() ? std::vector<GenerationEvent>() : run(pieces);
  }

  void stop_running(Sequence& sequence) {
    ranges.release(*std::exchange(sequence.range, nullptr));
    slots_.release(*std::exchange(sequence.slot, nullptr));
    free_streams_.push_back(sequence.stream);
  }

  void forget_finished() {
    ranges.forget_released();
    slots_.forget_released();
  }

  void clear_cache() {
    forget_finished();
    passes_.cache().clear();
  }

  Decoder& model;
  const TextCodec* codec;
  const EngineLimits limits;
  KvRanges ranges;
  Sequences running, waiting;  // together, in the order of their arrival
  RequestId last_id = 0;

 private:
  int64_t shared_chunk() const {
    return std::min(limits.chunk, model.backend().info().is_cpu ? kSharedChunkOnCpu : kSharedChunkOnGpu);
  }

  KeyKind kind_of(const Sequence& sequence) const {
    const auto& long_rope = model.config().rope.long_rope;
    return {sequence.adapter(), long_rope && sequence.length() > long_rope->original_context};
  }

  // Gives each running request a row for its newest token. If the cache is full, the youngest go back to
  // wait, and their keys are computed again unless they are still there.
  void make_room() {
    for (auto each = running.begin(); each != running.end(); ++each) {
      while (!ranges.grow(*each->range, each->length())) {
        const auto youngest = std::prev(running.end());
        stop_running(*youngest);
        waiting.splice(waiting.begin(), running, youngest);
        if (youngest == each) return;
      }
      const KeyKind kind = kind_of(*each);
      if (each->range->kind != kind) restart(*each, kind);
    }
  }

  void restart(Sequence& sequence, const KeyKind& kind) {
    sequence.range->kind = kind;
    sequence.range->tokens.clear();
    slots_.restart(*sequence.slot, kind);
  }

  // Gives the first waiting sequence its place in the cache, with all that can be reused. Later requests are
  // expected to leave it where it leaves an earlier one or the next, and at the end of its prompt.
  bool acquire_cache(Sequence& next) {
    const auto tokens = next.answer.tokens();
    const KeyKind kind = kind_of(next);
    int64_t shared = ranges.longest_shared(tokens.first(tokens.size() - 1), kind);
    // The last token of an answer needs no keys.
    next.range =
        ranges.acquire(tokens, kind, next.answer.longest() - 1, slots_.reusable(tokens.first(shared), kind));
    if (next.range == nullptr) return false;
    if (const auto after = std::next(waiting.begin()); after != waiting.end() && kind_of(*after) == kind)
      shared = std::max(shared, shared_length(tokens, after->answer.tokens()));
    const int64_t prompt_end = std::ssize(next.answer.request().prompt) - kPromptTail;
    next.branch = std::min(shared, prompt_end);
    next.slot = &slots_.acquire(next.range->tokens, kind, std::array{next.branch, prompt_end});
    return true;
  }

  bool start_next() {
    if (free_streams_.empty()) return false;
    Sequence& next = waiting.front();
    if (!acquire_cache(next)) return false;
    next.answer.note_reuse(std::ssize(next.range->tokens));
    next.stream = free_streams_.back();
    free_streams_.pop_back();
    next.last_pass = pass_count_;
    const GenerationRequest& request = next.answer.request();
    sampler_.start(next.stream, request.sampling, next.answer.tokens(), std::ssize(request.prompt));
    running.splice(running.end(), waiting, waiting.begin());
    return true;
  }

  // The oldest prompts, under the first one's adapter. A request starts only when a chunk has room for it, so
  // that it finds as much as can be in the cache, and no request starts before an older one.
  std::vector<Piece> next_prompts(int64_t room) {
    std::vector<Piece> pieces;
    const auto can_join = [&](const Sequence& sequence) {
      return room > 0 && (pieces.empty() || sequence.adapter() == pieces.front().sequence->adapter());
    };
    const auto offer = [&](Sequences::iterator sequence) {
      if (sequence->pending() == 1 || !can_join(*sequence)) return;
      const int64_t wanted = std::min(room, sequence->pending());
      const int64_t count = slots_.make_room(*sequence->slot, wanted);
      pieces.push_back({sequence, count});
      // If it stops for a snapshot at its branch, others can start from there in the next pass.
      room = count < wanted && sequence->slot->length() + count == sequence->branch ? 0 : room - count;
    };
    for (auto each = running.begin(); each != running.end(); ++each) offer(each);
    while (!waiting.empty() && can_join(waiting.front()) && start_next()) offer(std::prev(running.end()));
    return pieces;
  }

  // A token for each answer that shares the adapter of the answer that has waited longest.
  std::vector<Piece> next_answers() {
    const Sequence* neediest = nullptr;
    for (const Sequence& each : running) {
      if (each.pending() == 1 && (neediest == nullptr || each.last_pass < neediest->last_pass))
        neediest = &each;
    }
    std::vector<Piece> pieces;
    for (auto each = running.begin(); each != running.end(); ++each) {
      if (each->pending() == 1 && each->adapter() == neediest->adapter())
        pieces.push_back({each, slots_.make_room(*each->slot, 1)});
    }
    return pieces;
  }

  std::vector<GenerationEvent> run(const std::vector<Piece>& pieces) {
    ++pass_count_;
    TokenBatch batch;
    std::vector<Sequences::iterator> sampled;
    std::vector<Sampler::Draw> draws;
    for (const auto& [sequence, count] : pieces) {
      std::vector<int32_t>& cached = sequence->range->tokens;
      const auto tokens = sequence->answer.tokens().subspan(cached.size(), count);
      SequenceSlot& slot = *sequence->slot;
      batch.add_cached(tokens, sequence->range->first, std::ssize(cached), sequence->length(), slot.row);
      if (passes_.cache().windows()) batch.add_window_rows(slot.window_row + slot.length() - slot.dropped);
      for (auto* each : {&cached, &slot.tokens}) each->insert(each->end(), tokens.begin(), tokens.end());
      sequence->last_pass = pass_count_;
      if (sequence->pending() > 0) continue;
      batch.outputs.push_back(static_cast<int32_t>(batch.size() - 1));
      sampled.push_back(sequence);
      draws.push_back({sequence->stream, sequence->answer.draw()});
    }
    sampler_.set_draws(draws);
    const Tensor logits = passes_.run(std::move(batch), pieces.front().sequence->adapter());
    slots_.finish_pass();
    return logits ? sample(logits, sampled) : std::vector<GenerationEvent>();
  }

  // Even an attention weight of zero would carry NaN to the next sequence in these rows.
  void wipe(Sequence& sequence) {
    const SequenceCache& cache = passes_.cache();
    cache.clear_tokens(SequenceCache::Rows::kAll, sequence.range->first, sequence.range->rows);
    cache.clear_tokens(SequenceCache::Rows::kWindow, sequence.slot->window_row, cache.windows().own_rows());
    restart(sequence, kind_of(sequence));
  }

  std::vector<GenerationEvent> sample(const Tensor& logits,
                                      const std::vector<Sequences::iterator>& sequences) {
    std::vector<std::vector<float>> on_host(logits.rows);
    for (int64_t row = 0; row < logits.rows; ++row) {
      if (sequences[row]->answer.request().logprobs)
        on_host[row] = model.backend().read_floats(logits.slice_rows(row, 1));
    }
    const std::vector<int32_t> tokens = sampler_.choose(logits);
    std::vector<GenerationEvent> events;
    for (int64_t row = 0; row < logits.rows; ++row) {
      Sequence& sequence = *sequences[row];
      const auto ending = events.emplace_back(sequence.answer.push(tokens[row], on_host[row])).ending;
      if (!ending) {
        sampler_.note(sequence.stream, tokens[row]);
        continue;
      }
      if (ending == Ending::kNotFinite) wipe(sequence);
      stop_running(sequence);
      running.erase(sequences[row]);
    }
    return events;
  }

  CachedPasses passes_;
  SequenceSlots slots_;
  Sampler sampler_;
  std::vector<size_t> free_streams_;
  int64_t pass_count_ = 0;
  bool read_prompts_last_ = false;
};

Engine::Engine(Decoder& model, const TextCodec* codec, const EngineLimits& limits) {
  TEMPER_ASSERT(limits.context > 1 && limits.cache_tokens >= limits.context);
  TEMPER_ASSERT(limits.streams > 0 && limits.snapshots >= 0 && limits.chunk > 1);
  parts_ = std::make_unique<Parts>(model, codec, limits);
}

Engine::~Engine() = default;

const EngineLimits& Engine::limits() const { return parts_->limits; }

void Engine::check(const GenerationRequest& request) const {
  check_request(request, parts_->model.config().vocabulary, limits().context, limits().adapters);
}

RequestId Engine::add(GenerationRequest request) {
  check(request);
  parts_->waiting.emplace_back(++parts_->last_id, std::move(request), parts_->codec, limits().context);
  return parts_->last_id;
}

void Engine::cancel(RequestId request) {
  for (Parts::Sequences* sequences : {&parts_->running, &parts_->waiting}) {
    const auto found = std::find_if(sequences->begin(), sequences->end(),
                                    [&](const Parts::Sequence& each) { return each.answer.id() == request; });
    if (found == sequences->end()) continue;
    if (found->range != nullptr) parts_->stop_running(*found);
    sequences->erase(found);
  }
}

int64_t Engine::running() const { return std::ssize(parts_->running); }
int64_t Engine::waiting() const { return std::ssize(parts_->waiting); }
std::vector<GenerationEvent> Engine::step() { return parts_->step(); }
void Engine::forget_finished() { parts_->forget_finished(); }

void Engine::claim_cache() {
  TEMPER_ASSERT(idle());
  parts_->clear_cache();
}

void append(GenerationEvent& whole, const GenerationEvent& next) {
  whole.text += next.text;
  whole.reasoning += next.reasoning;
  whole.calls.insert(whole.calls.end(), next.calls.begin(), next.calls.end());
  whole.ids.insert(whole.ids.end(), next.ids.begin(), next.ids.end());
  whole.logprobs.insert(whole.logprobs.end(), next.logprobs.begin(), next.logprobs.end());
  whole.ending = next.ending;
  whole.counts = next.counts;
}

GenerationEvent generate_reply(Engine& engine, GenerationRequest request,
                               const std::function<bool(const GenerationEvent&)>& on_step) {
  TEMPER_ASSERT(engine.idle());
  GenerationEvent reply{.request = engine.add(std::move(request))};
  while (!reply.ending) {
    GenerationEvent step;
    for (const GenerationEvent& event : engine.step()) {
      append(step, event);
      append(reply, event);
    }
    if (on_step && !on_step(step) && !reply.ending) {
      engine.cancel(reply.request);
      reply.ending = Ending::kCancelled;
    }
  }
  if (reply.ending == Ending::kNotFinite) throw Error(ErrorCode::kNotFinite, kNotFiniteMessage);
  return reply;
}

}  // namespace temper
