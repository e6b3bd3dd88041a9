#include <algorithm>
#include <future>
#include <utility>

#include "base/interrupt.h"
#include "base/scope_exit.h"
#include "ranks/ranks.h"

namespace temper {
namespace {

constexpr std::chrono::milliseconds kBetweenMeetings(20);

enum Progress : int64_t { kWorking, kDone, kBroken };

}  // namespace

// A rank whose work has thrown comes to no more of these meetings. Its leave() is the next.
std::optional<Error> Ranks::keep_meeting(const Watched& watched, const std::shared_future<bool>& succeeded) {
  for (;;) {
    const bool over = succeeded.wait_for(kBetweenMeetings) == std::future_status::ready;
    if (over && !succeeded.get()) return std::nullopt;
    const std::string problem = watched.problem();
    if (!problem.empty()) watched.release();  // the meeting may be with a dead rank
    const std::vector<Word> words = meet({Purpose::kWatch, !problem.empty() ? kBroken
                                                           : over           ? kDone
                                                                            : kWorking});
    if (const auto broken = std::ranges::find(words, kBroken, &Word::count); broken != words.end()) {
      const auto other = broken - words.begin();
      return Error(fmt::format("rank {}: {}", other, gather(problem)[other]));
    }
    if (std::ranges::count(words, kDone, &Word::count) == size()) return std::nullopt;
  }
}

std::optional<Error> Ranks::watch(const Watched& watched) {
  TEMPER_ASSERT(are_several() && can_watch() && !watching_);
  // Only this thread may use the device, so it does the saving, and the other releases it for that.
  const std::function<void()> save = std::exchange(save_, watched.release);
  watching_ = true;
  const ScopeExit done([&] {
    save_ = save;
    watching_ = given_up_ = false;
  });
  const auto give_up = [&] {
    given_up_ = true;
    watched.release();
  };

  std::promise<bool> succeeded;
  auto watcher = std::async(std::launch::async, [&, outcome = succeeded.get_future().share()] {
    try {
      std::optional<Error> problem = keep_meeting(watched, outcome);
      if (problem) give_up();
      return problem;
    } catch (...) {
      give_up();
      throw;
    }
  });
  std::exception_ptr thrown;
  try {
    watched.work();
  } catch (...) {
    thrown = std::current_exception();
  }
  succeeded.set_value(!thrown);
  for (bool saved = !save; watcher.wait_for(kBetweenMeetings) != std::future_status::ready;) {
    if (interrupted() && !std::exchange(saved, true)) save();
  }
  std::optional<Error> problem = watcher.get();
  if (problem || !thrown) return problem;
  // Only now, or another rank might report the broken link in place of this error.
  watched.release();
  std::rethrow_exception(thrown);
}

}  // namespace temper
