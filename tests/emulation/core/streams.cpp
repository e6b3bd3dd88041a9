#include "emulation/core/streams.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "emulation/core/report.h"

namespace temper::emulator {
namespace {

bool reached(Mark mark) { return mark.stream == nullptr || mark.stream->finished >= mark.count; }

void pop(Stream& stream) {
  stream.pending.pop_front();
  ++stream.finished;
}

}  // namespace

Stream* Streams::find(const void* handle) {
  for (Stream& stream : streams_) {
    if (&stream == handle && !stream.destroyed) return &stream;
  }
  return nullptr;
}

int64_t Streams::count() const {
  return std::ranges::count_if(streams_, [](const Stream& stream) { return !stream.destroyed; });
}

bool Streams::busy() const {
  return std::ranges::any_of(streams_, [](const Stream& stream) { return !stream.pending.empty(); });
}

void Streams::submit(Stream& stream, Command command) {
  stream.pending.push_back(std::move(command));
  begin_what_may();
}

void Streams::run_to(Mark mark) {
  while (!abandoned_ && !reached(mark)) {
    const Command& next = mark.stream->pending.front();
    if (!reached(next.after)) {
      run_to(next.after);
      continue;
    }
    // A copy outlasts every kernel that does not wait for it.
    Stream* other = next.begun ? with_work_beside_copies() : nullptr;
    finish_first(other != nullptr ? *other : *mark.stream);
  }
}

void Streams::finish_first(Stream& stream) {
  stream.pending.front().finish();
  pop(stream);
  begin_what_may();
}

Stream* Streams::with_work_beside_copies() {
  for (Stream& stream : streams_) {
    if (!stream.pending.empty() && stream.pending.front().finish && !stream.pending.front().begun)
      return &stream;
  }
  return nullptr;
}

void Streams::run_all() {
  for (Stream& stream : streams_) run_to(stream.end());
}

// Afterwards, the first command of each stream is a wait that has not ended, or has only to finish.
void Streams::begin_what_may() {
  for (bool changed = !abandoned_; std::exchange(changed, false);) {
    for (Stream& stream : streams_) {
      if (stream.pending.empty() || !reached(stream.pending.front().after)) continue;
      Command& next = stream.pending.front();
      if (next.begin && !std::exchange(next.begun, true)) next.begin();
      if (next.finish) continue;
      pop(stream);
      changed = true;
    }
  }
}

Command copy_command(void* to, const void* from, size_t bytes) {
  const auto snapshot = std::make_shared<std::vector<char>>();
  const auto begin = [=] {
    snapshot->assign(static_cast<const char*>(from), static_cast<const char*>(from) + bytes);
    std::memset(to, 0xff, bytes);
  };
  const auto finish = [=] {
    if (bytes == 0) return;
    const auto* poison = static_cast<const unsigned char*>(to);
    if (poison[0] != 0xff || std::memcmp(poison, poison + 1, bytes - 1) != 0)
      violation("a copy's destination was written while the copy was under way");
    if (std::memcmp(snapshot->data(), from, bytes) != 0)
      violation("a copy's source was written while the copy was under way");
    std::memcpy(to, snapshot->data(), bytes);
  };
  return {begin, finish, {}};
}

}  // namespace temper::emulator
