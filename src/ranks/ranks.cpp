#include "ranks/ranks.h"

#include <algorithm>
#include <numeric>
#include <thread>

#include "base/error_json.h"
#include "base/interrupt.h"
#include "base/json.h"
#include "base/stopwatch.h"

namespace temper {
namespace {

constexpr int64_t kMostBytesAtOnce = kGiB;  // MPI counts in an int

// A rank that waits long, as while rank 0 encodes images, leaves its core to the others. It is then late by
// a small share of the wait.
constexpr double kSpinSeconds = 1e-3;
constexpr double kLongestNapSeconds = 5e-3;
constexpr double kNapShare = 1.0 / 32;

}  // namespace

Ranks::Ranks(std::unique_ptr<Transport> transport) : transport_(std::move(transport)) {
  check(transport_->join(place_));
}

Ranks& Ranks::alone() {
  static Ranks one;
  return one;
}

void Ranks::check(Transport::Problem problem) {
  if (problem == nullptr) return;
  breakage_.emplace(fmt::format("MPI has failed: {}", problem));
  throw RankFailed(*breakage_);
}

// Data moves only while its ranks poll, but a meeting's few bytes are sent at once.
void Ranks::await(Transport::Problem started, bool may_sleep) {
  check(started);
  std::function<void()> save = save_;
  for (const Stopwatch waited;;) {
    if (save && interrupted()) std::exchange(save, nullptr)();
    bool finished = false;
    check(transport_->poll(finished));
    if (finished) return;
    if (const double seconds = waited.seconds(); may_sleep && seconds > kSpinSeconds) {
      std::this_thread::sleep_for(
          std::chrono::duration<double>(std::min(seconds * kNapShare, kLongestNapSeconds)));
    } else {
      std::this_thread::yield();
    }
  }
}

void Ranks::broadcast(void* data, int64_t bytes, int root) {
  for (int64_t first = 0; first < bytes; first += kMostBytesAtOnce) {
    const auto count = static_cast<int>(std::min(kMostBytesAtOnce, bytes - first));
    await(transport_->start_broadcast(static_cast<char*>(data) + first, count, root), false);
  }
}

std::vector<Ranks::Word> Ranks::gather_words(const Word& own) {
  std::vector<Word> words(size());
  await(transport_->start_gather(&own, words.data(), sizeof(Word)), true);
  return words;
}

std::optional<Error> Ranks::first_failure(const std::vector<Word>& words, std::string own) {
  const auto failed = std::ranges::find(words, Purpose::kFail, &Word::purpose);
  if (failed == words.end()) return std::nullopt;
  const auto root = static_cast<int>(failed - words.begin());
  own.resize(failed->count);
  broadcast(own.data(), failed->count, root);
  const Error error = error_in(Json::parse(own)).value();
  return Error(error.code(), fmt::format("rank {}: {}", root, error.what()));
}

std::vector<Ranks::Word> Ranks::meet(Word own) {
  TEMPER_ASSERT(!ended_ && !breakage_);
  if (interrupted()) own = {Purpose::kStop};
  std::vector<Word> words = gather_words(own);
  ended_ = true;
  if (const auto failure = first_failure(words, "")) throw RankFailed(*failure);
  if (std::ranges::count(words, Purpose::kStop, &Word::purpose) > 0) throw RanksStopped();
  for (const Word& word : words)
    TEMPER_ASSERT(word.purpose == own.purpose &&
                  (own.purpose != Purpose::kSumMany || word.count == own.count));
  ended_ = false;
  return words;
}

double Ranks::sum(double value) {
  if (!are_several()) return value;
  double total = 0;
  for (const Word& word : meet({.purpose = Purpose::kSumOne, .value = value})) total += word.value;
  return total;
}

void Ranks::sum(std::vector<float>& values) {
  if (!are_several()) return;
  TEMPER_ASSERT(values.size() * sizeof(float) <= kMostBytesAtOnce);
  sums_.resize(values.size());
  meet({Purpose::kSumMany, std::ssize(values)});
  await(transport_->start_sum(values.data(), sums_.data(), static_cast<int>(values.size())), false);
  values.swap(sums_);
}

void Ranks::share(std::string& text) {
  if (!are_several()) return;
  text.resize(meet({Purpose::kShare, std::ssize(text)}).front().count);
  broadcast(text.data(), std::ssize(text), 0);
}

void Ranks::share(TensorMap& tensors) {
  if (!are_several()) return;
  Json list = Json::array();
  for (const auto& [name, tensor] : tensors) list.push_back({name, tensor.type, tensor.shape});
  std::string contents = list.dump();
  share(contents);
  if (!leads()) {
    tensors.clear();
    for (const Json& entry : Json::parse(contents)) {
      HostTensor tensor{entry[1].get<DType>(), entry[2].get<std::vector<int64_t>>()};
      tensor.allocate();
      tensors[entry[0].get<std::string>()] = std::move(tensor);
    }
  }
  meet({Purpose::kShare});  // a rank may have had no memory for them
  // Rank 0's are only read.
  for (const auto& [name, tensor] : tensors) broadcast(const_cast<void*>(tensor.data), tensor.bytes(), 0);
}

std::vector<std::string> Ranks::gather(const std::string& text) {
  if (!are_several()) return {text};
  const std::vector<Word> words = meet({Purpose::kGather, std::ssize(text)});
  const int64_t longest = std::ranges::max(words, {}, &Word::count).count;
  TEMPER_ASSERT(longest <= kMostBytesAtOnce);
  std::string own = text;
  own.resize(longest);
  std::string all(longest * size(), '\0');
  await(transport_->start_gather(own.data(), all.data(), static_cast<int>(longest)), false);
  std::vector<std::string> texts(size());
  for (int i = 0; i < size(); ++i) texts[i] = all.substr(i * longest, words[i].count);
  return texts;
}

void Ranks::stop_if_interrupted() {
  if (!are_several() || !(interrupted() || given_up_)) return;
  if (watching_) throw RanksStopped();
  meet({Purpose::kStop});
}

bool Ranks::shows(LogLevel level, std::string_view message) {
  if (level == LogLevel::kWarning) warnings_.emplace(message);
  return leads();
}

void Ranks::relay_warnings() {
  const std::vector<std::string> lists = gather(to_text(Json(warnings_)));
  std::set<std::string> shown = warnings_;
  for (int other = 1; leads() && other < size(); ++other) {
    for (const Json& warning : Json::parse(lists[other])) {
      if (shown.insert(warning.get<std::string>()).second)
        warn("rank {}: {}", other, warning.get<std::string>());
    }
  }
}

void Ranks::leave(const std::optional<Error>& error) {
  if (!transport_) return;
  if (breakage_) throw RankFailed(*breakage_);
  std::optional<Error> failure;
  if (!std::exchange(ended_, true)) {
    const std::string report = error ? to_text(error_json(*error)) : "";
    failure =
        first_failure(gather_words({error ? Purpose::kFail : Purpose::kStop, std::ssize(report)}), report);
  }
  gather_words({Purpose::kStop});  // launchers end a job when a process does, and rank 0 may still be saving
  check(transport_->leave());
  if (failure && leads() && !error) throw RankFailed(*failure);
}

// The largest first, each to the rank that has least.
std::vector<int> assign_to_ranks(std::span<const int64_t> costs, int ranks) {
  std::vector<size_t> order(costs.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) { return costs[a] > costs[b]; });
  std::vector<int64_t> loads(ranks);
  std::vector<int> owners(costs.size());
  for (const size_t i : order) {
    owners[i] = static_cast<int>(std::ranges::min_element(loads) - loads.begin());
    loads[owners[i]] += costs[i];
  }
  return owners;
}

}  // namespace temper
