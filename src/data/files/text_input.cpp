#include "data/files/text_input.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/utf8.h"

namespace temper {

TextInput::TextInput(const Path& file) : name_(file.string()), stream_(open_stream(file)) {
  marked_as_utf8_ = skip_byte_order_mark();
}

TextInput::TextInput(std::string_view text, std::string name, int64_t line)
    : name_(std::move(name)), rest_(text), line_(line) {}

void TextInput::convert_from(const std::string& encoding) {
  if (marked_as_utf8_) return;
  stream_ = convert_stream(std::exchange(rest_, {}), std::move(stream_), encoding);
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
