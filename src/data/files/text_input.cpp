#include "data/files/text_input.h"

#define ZLIB_CONST
#include <iconv.h>
#include <zlib.h>
#include <zstd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/utf8.h"

namespace temper {

class ByteStream {
 public:
  virtual ~ByteStream() = default;
  // Up to 64 KiB, valid until the next call. Empty only at the end.
  virtual std::string_view next() = 0;
};

namespace {

// Bytes that cannot be decompressed or converted. The reader knows the line, and adds it.
class StreamError : public Error {
 public:
  using Error::Error;
};

using StreamBuffer = std::array<char, 1 << 16>;

class FileStream : public ByteStream {
 public:
  explicit FileStream(const Path& file)
      : name_(file), file_(open_to_read(file)), start_(read_chunk(file_.get(), name_, buffer_)) {}

  std::string_view start() const { return start_; }
  std::string_view next() override {
    return start_.empty() ? read_chunk(file_.get(), name_, buffer_) : std::exchange(start_, {});
  }

 private:
  Path name_;
  File file_;
  StreamBuffer buffer_{};
  std::string_view start_;
};

// Decompresses any number of gzip members or zstd frames, as `cat` joins them.
class Decompressor : public ByteStream {
 public:
  explicit Decompressor(std::unique_ptr<ByteStream> source) : source_(std::move(source)) {}

  std::string_view next() final {
    for (;;) {
      if (input_.empty()) input_ = source_->next();
      const bool at_end = input_.empty();
      if (at_end && frame_done_) return {};
      if (const size_t count = step(); count > 0) return {output_.data(), count};
      if (at_end && !frame_done_) throw StreamError("the compressed file is cut short");
    }
  }

 protected:
  // Takes from input_, sets frame_done_, and returns the bytes put in output_.
  virtual size_t step() = 0;

  std::string_view input_;
  StreamBuffer output_{};
  bool frame_done_ = false;

 private:
  std::unique_ptr<ByteStream> source_;
};

class GzipStream : public Decompressor {
 public:
  explicit GzipStream(std::unique_ptr<ByteStream> source) : Decompressor(std::move(source)) {
    constexpr int kGzipWindow = MAX_WBITS + 16;
    if (inflateInit2(&stream_, kGzipWindow) != Z_OK) throw std::bad_alloc();
  }

 private:
  size_t step() override {
    if (frame_done_) inflateReset(&stream_);
    stream_.next_in = reinterpret_cast<const Bytef*>(input_.data());
    stream_.avail_in = static_cast<uInt>(input_.size());
    stream_.next_out = reinterpret_cast<Bytef*>(output_.data());
    stream_.avail_out = static_cast<uInt>(output_.size());
    const int status = inflate(&stream_, Z_NO_FLUSH);
    if (status != Z_OK && status != Z_STREAM_END && status != Z_BUF_ERROR)
      throw StreamError(fmt::format("damaged gzip data: {}", stream_.msg ? stream_.msg : zError(status)));
    frame_done_ = status == Z_STREAM_END;
    input_.remove_prefix(input_.size() - stream_.avail_in);
    return output_.size() - stream_.avail_out;
  }

  z_stream stream_{};
  std::unique_ptr<z_stream, int (*)(z_stream*)> owner_{&stream_, inflateEnd};
};

class ZstdStream : public Decompressor {
 public:
  explicit ZstdStream(std::unique_ptr<ByteStream> source) : Decompressor(std::move(source)) {
    if (!context_) throw std::bad_alloc();
  }

 private:
  size_t step() override {
    ZSTD_inBuffer from{input_.data(), input_.size(), 0};
    ZSTD_outBuffer to{output_.data(), output_.size(), 0};
    const size_t status = ZSTD_decompressStream(context_.get(), &to, &from);
    if (ZSTD_isError(status) != 0)
      throw StreamError(fmt::format("cannot read the zstd data: {}", ZSTD_getErrorName(status)));
    frame_done_ = status == 0;
    input_.remove_prefix(from.pos);
    return to.pos;
  }

  std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> context_{ZSTD_createDCtx(), ZSTD_freeDCtx};
};

// `start` and then `rest` as UTF-8.
class ConvertedStream : public ByteStream {
 public:
  ConvertedStream(std::string_view start, std::unique_ptr<ByteStream> rest, const std::string& encoding)
      : input_(start),
        source_(std::move(rest)),
        encoding_(encoding),
        converter_(iconv_open("UTF-8", encoding.c_str())) {
    if (reinterpret_cast<intptr_t>(converter_) == -1)
      throw UsageError(fmt::format("--encoding {}: not a name that `iconv -l` lists", encoding));
  }
  ~ConvertedStream() override { iconv_close(converter_); }
  ConvertedStream(const ConvertedStream&) = delete;
  ConvertedStream& operator=(const ConvertedStream&) = delete;

  std::string_view next() override {
    for (bool at_end = false;;) {
      char *from = input_.data(), *to = output_.data();
      size_t from_left = input_.size(), to_left = output_.size();
      // A null input asks for the letter that some encodings hold back in case an accent follows.
      const size_t result = iconv(converter_, at_end ? nullptr : &from, &from_left, &to, &to_left);
      const bool invalid = result == static_cast<size_t>(-1) && errno == EILSEQ;
      input_.erase(0, input_.size() - from_left);
      if (to != output_.data()) return {output_.data(), output_.size() - to_left};
      if (invalid || (at_end && !input_.empty()))
        throw StreamError(fmt::format("the text is not in the encoding {} that --encoding names", encoding_));
      if (at_end) return {};
      const std::string_view more = source_->next();
      at_end = more.empty();
      input_ += more;
    }
  }

 private:
  std::string input_;
  std::unique_ptr<ByteStream> source_;
  std::string encoding_;
  iconv_t converter_;
  StreamBuffer output_{};
};

// A file or pipe, decompressed if it is gzip or zstd.
std::unique_ptr<ByteStream> open_stream(const Path& file) {
  auto stream = std::make_unique<FileStream>(file);
  const std::string_view start = stream->start();
  if (start.starts_with("\x1F\x8B")) return std::make_unique<GzipStream>(std::move(stream));
  // A frame, or the skippable frame with which pzstd starts.
  if (start.starts_with("\x28\xB5\x2F\xFD") || start.starts_with("\x50\x2A\x4D\x18"))
    return std::make_unique<ZstdStream>(std::move(stream));
  return stream;
}

}  // namespace

TextInput::TextInput(const Path& file) : name_(file.string()), stream_(open_stream(file)) {
  marked_as_utf8_ = skip_byte_order_mark();
}

TextInput::TextInput(std::string_view text, std::string name, int64_t line)
    : name_(std::move(name)), rest_(text), line_(line) {}

TextInput::~TextInput() = default;

void TextInput::convert_from(const std::string& encoding) {
  if (marked_as_utf8_) return;
  stream_ = std::make_unique<ConvertedStream>(std::exchange(rest_, {}), std::move(stream_), encoding);
  skip_byte_order_mark();
}

bool TextInput::skip_byte_order_mark() {
  const bool has_mark = look_ahead(64 * kKiB).starts_with(utf8::kByteOrderMark);
  rest_ = utf8::without_byte_order_mark(rest_);
  return has_mark;
}

std::string_view TextInput::look_ahead(size_t bytes) {
  if (!stream_ || rest_.size() >= bytes) return rest_;
  buffer_.erase(0, buffer_.size() - rest_.size());
  try {
    for (std::string_view part; buffer_.size() < bytes && !(part = stream_->next()).empty();) buffer_ += part;
  } catch (const StreamError& error) {
    rest_ = buffer_;
    skip(rest_.size());
    fail("{}:{}: {}", name_, line_, error.what());
  }
  return rest_ = buffer_;
}

void TextInput::skip(size_t count) {
  for (const char c : rest_.substr(0, count)) {
    if (c == '\r' || (c == '\n' && previous_ != '\r')) ++line_;
    previous_ = c;
  }
  rest_.remove_prefix(count);
}

bool TextInput::read_line(std::string& line) {
  line.clear();
  for (const int64_t number = line_; line_ == number && !peek().empty();) {
    const auto ending = std::ranges::find_if(rest_, [](char c) { return c == '\n' || c == '\r'; });
    const std::string_view part = rest_.substr(0, ending - rest_.begin() + 1);
    line += part;
    skip(part.size());
    check_row_size(line.size(), number);
  }
  if (line.ends_with('\r') && peek().starts_with('\n')) {
    line += '\n';
    skip(1);
  }
  return !line.empty();
}

void TextInput::skip_to_line(int64_t number) {
  for (std::string line; line_ < number && !peek().empty();) read_line(line);
}

void TextInput::check_row_size(size_t bytes, int64_t line) const {
  if (bytes > kMaxRowBytes)
    fail("{}:{}: the row is longer than the limit of {}", name_, line, format_bytes(kMaxRowBytes));
}

void check_row_bytes(std::string_view text) {
  if (const size_t at = std::min(utf8::valid_length(text), text.find('\0')); at < text.size())
    fail("expected UTF-8 text, found the byte 0x{:02X}", static_cast<uint8_t>(text[at]));
}

}  // namespace temper
