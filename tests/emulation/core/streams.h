#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <list>

namespace temper::emulator {

struct Stream;

// The point on a stream that has been reached once `count` commands have finished.
struct Mark {
  Stream* stream = nullptr;
  int64_t count = 0;
};

struct Command {
  std::function<void()> begin;   // called as early as the order allows
  std::function<void()> finish;  // called only when something waits for it
  Mark after;                    // on another stream
  bool begun = false;
};

struct Stream {
  std::deque<Command> pending;
  int64_t finished = 0;
  bool destroyed = false;  // it stays, for the marks on it

  Mark end() { return {this, finished + static_cast<int64_t>(pending.size())}; }
};

// A device's streams, as unhelpful as their rules allow: all that the program has not ordered overlaps.
class Streams {
 public:
  Stream* create() { return &streams_.emplace_back(); }
  Stream* find(const void* handle);  // null unless it is alive
  int64_t count() const;
  bool busy() const;

  void submit(Stream& stream, Command command);
  void run_to(Mark mark);
  void run_all();
  // Drops all pending work. A command may call it.
  void abandon() { abandoned_ = true; }

 private:
  void begin_what_may();
  void finish_first(Stream& stream);
  Stream* with_work_beside_copies();

  std::list<Stream> streams_;
  bool abandoned_ = false;
};

// A copy that lasts from its beginning to its finish. Meanwhile the destination is NaN, and a change to
// either side is a violation.
Command copy_command(void* to, const void* from, size_t bytes);

}  // namespace temper::emulator
