#include "data/text/row_jobs.h"

#include <memory>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "data/files/row_reader.h"
#include "system/ordered_jobs.h"

namespace temper {
namespace {

class ParsedRowJob final : public OrderedJobs::Job {
 public:
  ParsedRowJob(DatasetBuilder& builder, Json row, int64_t line)
      : builder_(builder), row_(std::move(row)), line_(line) {}

  void prepare() override { builder_.encoder().prepare(row_, draft_); }
  void finish() override { builder_.add_row(row_, draft_, line_); }

 private:
  DatasetBuilder& builder_;
  Json row_;
  int64_t line_;
  RowDraft draft_;
};

class JsonRowJob final : public OrderedJobs::Job {
 public:
  JsonRowJob(DatasetBuilder& builder, std::string_view text, const Path& file, int64_t line)
      : builder_(builder), text_(text), file_(file), line_(line) {}

  void prepare() override {
    builder_.encoder().prepare(row_.prepare([this] { return parse(); }), draft_);
  }

  void finish() override {
    const Json* row = nullptr;
    try {
      row = &row_.get([this] { return parse(); });
    } catch (const Error& error) {
      return builder_.add_broken(error.what());
    }
    builder_.add_row(*row, draft_, line_);
  }

 private:
  Json parse() const { return parse_row(text_, file_.native(), line_, builder_.encoder().columns()); }

  DatasetBuilder& builder_;
  std::string text_;
  const Path& file_;
  int64_t line_;
  Ahead<Json> row_;
  RowDraft draft_;
};

class PlainTextJob final : public OrderedJobs::Job {
 public:
  PlainTextJob(DatasetBuilder& builder, std::string_view text, int64_t line)
      : builder_(builder), text_(text), line_(line) {}

  void prepare() override { builder_.prepare_plain_text(text_, draft_); }
  void finish() override { builder_.add_plain_text(text_, draft_, line_); }

 private:
  DatasetBuilder& builder_;
  std::string text_;
  int64_t line_;
  Ahead<DividedText> draft_;
};

// About the memory that a value takes.
int64_t bytes_in(const Json& value) {
  int64_t bytes = sizeof(Json);
  if (value.is_string()) return bytes + std::ssize(value.get_ref<const std::string&>());
  if (value.is_object()) {
    for (const auto& [key, item] : value.get_ref<const Json::object_t&>())
      bytes += static_cast<int64_t>(sizeof(std::string) + key.size()) + bytes_in(item);
  } else if (value.is_array()) {
    for (const Json& item : value) bytes += bytes_in(item);
  }
  return bytes;
}

// Makes a job of each row of one file.
class JobSink final : public RowSink {
 public:
  JobSink(OrderedJobs& jobs, DatasetBuilder& builder, const Path& file)
      : jobs_(jobs), builder_(builder), file_(file) {}

  void add_row(Json row, int64_t line) override {
    const int64_t bytes = bytes_in(row);
    jobs_.add(std::make_unique<ParsedRowJob>(builder_, std::move(row), line), bytes);
  }
  void add_json(std::string_view text, int64_t line) override {
    jobs_.add(std::make_unique<JsonRowJob>(builder_, text, file_, line), std::ssize(text));
  }
  void add_plain_text(std::string_view text, int64_t line) override {
    jobs_.add(std::make_unique<PlainTextJob>(builder_, text, line), std::ssize(text));
  }
  void add_broken(const std::string& error) override {
    jobs_.then([&builder = builder_, error] { builder.add_broken(error); });
  }
  void note_guess(const std::string& guess) override {
    jobs_.then([&builder = builder_, guess] { builder.note_guess(guess); });
  }

 private:
  OrderedJobs& jobs_;
  DatasetBuilder& builder_;
  const Path& file_;
};

}  // namespace

void read_files(std::span<const Path> files, DatasetBuilder& builder) {
  const DatasetOptions& options = builder.options();
  const OrderedJobs::Options how{.threads = options.threads, .stops_at_failure = !options.read.skip_bad_rows};
  OrderedJobs::run(how, [&](OrderedJobs& jobs) {
    for (const Path& file : files) {
      jobs.then([&builder, &file] { builder.start_file(file); });
      JobSink sink(jobs, builder, file);
      read_rows(file, options.read, sink);
      jobs.then([&builder] { builder.end_file(); });
    }
  });
}

}  // namespace temper
