#include <fmt/ranges.h>

#include <condition_variable>
#include <mutex>

#include "base/log.h"
#include "data/load_dataset.h"
#include "system/ordered_jobs.h"

namespace temper {
namespace {

using ::testing::Not;

constexpr int kManyThreads = 3;
constexpr int kRows = 6000;  // about three blocks of so many threads

std::string repeated(int count, const std::function<std::string(int)>& row) {
  std::string text;
  for (int i = 0; i < count; ++i) text += row(i) + "\n";
  return text;
}

std::string good_row(int i) {
  return fmt::format(R"({{"prompt": "What is {0}?", "completion": "It is {0}."}})", i);
}

std::string mixed_row(int i) {
  const std::string nested = std::string(kMaxJsonDepth, '[') + std::string(kMaxJsonDepth, ']');
  const std::string rows[] = {
      kText,
      kChat,
      R"({"question": "a", "answer": 1.50, "id": 7})",
      R"({"prompt": "a", "completion": [1e-320]})",
      R"({'instruction': 'a', 'output': 'b',} {"text": "c"})",
      R"({"prompt": "", "completion": ""})",
      R"({"prompt": " ", "completion": "<s>"})",
      R"({"prompt": "a", "completion": "b", "is_correct": true})",
      R"({"prompt": "a", "completion": "c", "is_correct": false})",
      R"({"prompt": "a", "completion": "b", "is_correct": false, "reasoning": "lost"})",
      R"({"prompt": "a", "completion": "b", "reasoning": "lost"})",
      R"({"prompt": "a", "completion": "b", "weight": 2})",
      R"({"prompt": "a b", "completion": "c", "input": "d"})",
      R"({"prompt": "a b", "completion": "c", "input": "b"})",
      R"({"messages": [{"role": "assistant", "content": "b"}]})",
      R"({"text": )",
      "{\"text\": \"\xFF\"}",
      "{\"text\": " + nested + "}",
      to_text({{"text", std::string(400, 'z')}})};
  return i % 2 == 0 ? good_row(i) : rows[i / 2 % std::size(rows)];
}

class ReadingThreads : public LoadDataset {
 protected:
  // All that reading shows: the log, then the error or the dataset.
  std::vector<std::string> outcome(const Path& data, DatasetOptions options, int threads) {
    codec_ = TextCodec(fixture("tokenizers/llama2"));  // some lines are logged once for a codec
    options.threads = threads;
    std::vector<std::string> shown;
    const LogFilter filter([&](LogLevel, std::string_view line) { return shown.emplace_back(line), false; });
    try {
      const Dataset read = load_dataset(data, codec_, options);
      shown.push_back(fmt::format("{}; {} {} {} {} {} {}", describe(read), read.targets, read.targets_cut,
                                  read.length_needed, read.rows_with_empty_prompt,
                                  read.rows_spelling_special_tokens, codec_.has_spelled_tools()));
      for (const auto& [file, end] : read.sources) shown.push_back(fmt::format("{} {}", file, end));
      for (const Example& each : read.examples)
        shown.push_back(fmt::format("{} {} {}", each.line, each.ids,
                                    std::vector<int>(each.trained.begin(), each.trained.end())));
    } catch (const Error& error) {
      shown.push_back("error: "s + error.what());
    }
    return shown;
  }

  // Returns the outcome as one text.
  std::string expect_same(const Path& data, const DatasetOptions& options = {}) {
    const std::vector<std::string> one = outcome(data, options, 1),
                                   many = outcome(data, options, kManyThreads);
    const auto [wanted, found] = std::ranges::mismatch(one, many);
    EXPECT_EQ(found == many.end() ? "the end" : *found, wanted == one.end() ? "the end" : *wanted);
    return fmt::to_string(fmt::join(many, "\n"));
  }

  const DatasetOptions skipping_{.max_length = 64, .read = {.skip_bad_rows = true}};
};

TEST_F(ReadingThreads, MixedRowsGiveWhatOneThreadGives) {
  const std::string rows = repeated(kRows, mixed_row);
  EXPECT_THAT(expect_same(folder_.write("a.jsonl", rows), skipping_),
              AllOf(HasSubstr("skipped as broken"), HasSubstr("left out"), HasSubstr("rows cut")));
  // The first row with an input decides for the others.
  const std::string first = R"({"prompt": "a b", "completion": "c", "input": "a"})";
  EXPECT_THAT(expect_same(folder_.write("a.jsonl", first + "\n" + rows), skipping_), HasSubstr("\"input\""));
}

TEST_F(ReadingThreads, TheFirstFaultStopsIt) {
  const auto row = [](int i) { return i < kRows / 2 ? good_row(i) : i % 2 == 0 ? R"({"a": 1})" : "{"; };
  EXPECT_THAT(expect_same(folder_.write("a.jsonl", repeated(kRows, row))),
              HasSubstr("a.jsonl:3001: expected"));
  // The reader meets the byte before the row above it is encoded.
  const std::string good = repeated(kRows / 4, good_row);
  EXPECT_THAT(expect_same(folder_.write("a.jsonl", good + "{}\n\xFF\n")), HasSubstr("a.jsonl:1501: "));
  EXPECT_THAT(expect_same(folder_.write("a.jsonl", good + "\xFF\n")), HasSubstr("1501: expected UTF-8"));
}

TEST_F(ReadingThreads, EachFileKeepsItsMessages) {
  const std::string cells = repeated(kRows / 4, [](int i) { return fmt::format("q{0},a{0}", i); });
  folder_.write("a.jsonl", "{}\n" + repeated(kRows / 4, good_row));
  folder_.write("b.csv", "A title\nprompt,completion\n" + cells + "a,b,c\n");
  folder_.write("c.jsonl", "");
  folder_.write("d.parquet", read_file(fixture("parquet/chat_plain.parquet"), kMiB));
  folder_.write("e.csv", "Frage,Antwort\n" + cells);
  EXPECT_THAT(expect_same(folder_.path(), skipping_),
              AllOf(HasSubstr("the header is on line 2"), HasSubstr("c.jsonl: the file has no rows")));
  EXPECT_THAT(expect_same(folder_.path()), AllOf(HasSubstr("a.jsonl:1: "), Not(HasSubstr("header"))));
}

TEST_F(ReadingThreads, DocumentsShareBlocks) {
  for (int file = 0; file < 40; ++file)
    folder_.write(fmt::format("{}.txt", file),
                  repeated(150, [&](int i) { return fmt::format("Line {} of {}", i, file); }));
  EXPECT_THAT(expect_same(folder_.path(), {.max_length = 64}), HasSubstr("40 of 40 rows divided"));
  EXPECT_THAT(expect_same(folder_.path(), {.read = {.text_rows = "line"}}), HasSubstr("6000 rows"));
}

TEST_F(ReadingThreads, ARowThatIsLeftOutLogsNothing) {
  const auto with_tools = [](bool good) {
    return fmt::format(
        R"({{"prompt": "a", "completion": "b", "tools": [{{"type": "function", "function": {{"name": "f"}}}}], "is_correct": {}}})",
        good);
  };
  const std::string rows = lines({with_tools(false), "{}"}) + repeated(kRows / 4, good_row);
  EXPECT_THAT(expect_same(folder_.write("a.jsonl", rows), skipping_), Not(HasSubstr("no place for tools")));
  EXPECT_THAT(expect_same(folder_.write("a.jsonl", rows + with_tools(true)), skipping_),
              HasSubstr("no place for tools"));
}

TEST(OrderedJobs, AllThreadsPrepareAndFewJobsWait) {
  struct Counts {
    std::mutex mutex;
    std::condition_variable changed;
    int started = 0, finished = 0;
    bool met = true;
  } counts;
  // The first jobs wait until each thread has one.
  struct Meeting final : OrderedJobs::Job {
    explicit Meeting(Counts& given) : counts(given) {}
    void prepare() override {
      std::unique_lock lock(counts.mutex);
      ++counts.started;
      counts.changed.notify_all();
      const auto all_came = [&] { return counts.started >= kManyThreads; };
      counts.met &= counts.changed.wait_for(lock, std::chrono::minutes(1), all_came);
    }
    void finish() override { ++counts.finished; }

    Counts& counts;
  };
  OrderedJobs::run({.threads = kManyThreads}, [&](OrderedJobs& jobs) {
    for (int added = 1; added <= 100; ++added) {
      jobs.add(std::make_unique<Meeting>(counts), 8 * kMiB);
      EXPECT_LT(added - counts.finished, 8);
    }
  });
  EXPECT_TRUE(counts.met);
  EXPECT_EQ(counts.started, 100);
  EXPECT_EQ(counts.finished, 100);
}

}  // namespace
}  // namespace temper
