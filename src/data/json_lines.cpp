#include "data/json_lines.h"

#include <array>
#include <cerrno>
#include <cstring>
#include <memory>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "text/tokenizer/quote.h"
#include "text/tokenizer/utf8.h"

namespace temper {
namespace {

constexpr std::string_view kWanted = "expected JSON Lines in UTF-8, with one object on each line";

std::string_view trim(std::string_view line) {
  if (line.starts_with(utf8::kByteOrderMark)) line.remove_prefix(utf8::kByteOrderMark.size());
  line.remove_prefix(std::min(line.find_first_not_of(" \t"), line.size()));
  return line.substr(0, line.find_last_not_of(" \t") + 1);
}

// What a file is, given the start of its first row, if that is not JSON Lines.
std::optional<std::string> other_format(std::string_view start) {
  static constexpr std::pair<std::string_view, std::string_view> kSignatures[] = {
      {"\xFF\xFE", "UTF-16 text"},
      {"\xFE\xFF", "UTF-16 text"},
      {"PAR1", "a Parquet file"},
      {"ARROW1", "an Arrow file"},
      {"\xFF\xFF\xFF\xFF", "an Arrow file"},
      {"\x1F\x8B", "a gzip archive"},
      {"\x28\xB5\x2F\xFD", "a zstd archive"},
      {"PK\x03\x04", "a zip archive or a spreadsheet"},
      {"version https://git-lfs", "a Git LFS pointer (run `git lfs pull`)"},
      {"[", "a JSON array"}};
  for (const auto& [signature, name] : kSignatures) {
    if (start.starts_with(signature)) return std::string(name);
  }
  if (start.substr(0, 4).find('\0') != std::string_view::npos) return "UTF-16 text or binary data";
  if (start == "{") return "JSON spread over several lines";
  if (start.starts_with('{')) return std::nullopt;
  const bool has_columns = start.find_first_of(",\t") != std::string_view::npos;
  return fmt::format("{}: {}", has_columns ? "CSV, TSV or plain text" : "plain text", quote(start));
}

class LineParser {
 public:
  LineParser(const Path& file, const RowVisitor& visit) : name_(file.string()), visit_(visit) {}

  void append(std::string_view bytes) {
    line_ += bytes;
    if (std::ssize(line_) <= kMaxRowBytes) return;
    check_format(trim(line_));
    fail("{}:{}: the line is longer than the limit of {}", name_, number_, format_bytes(kMaxRowBytes));
  }

  // `ending` is LF or CR. The LF of a CRLF ends nothing more.
  void end_line(char ending = '\n') {
    if (std::exchange(last_ending_, ending) == '\r' && ending == '\n' && line_.empty()) return;
    if (const std::string_view text = trim(line_); !text.empty()) {
      check_format(text);
      visit_(parse(text), number_);
    }
    line_.clear();
    ++number_;
  }

 private:
  void check_format(std::string_view text) {
    if (std::exchange(format_checked_, true) || text.empty()) return;
    if (const auto format = other_format(text)) fail("{}:{}: {}, found {}", name_, number_, kWanted, *format);
  }

  Json parse(std::string_view text) const {
    // The JSON library would take a zero byte for the end of the line.
    if (const size_t at = std::min(utf8::valid_length(text), text.find('\0')); at < text.size())
      fail("{}:{}: expected UTF-8 text, found the byte 0x{:02X}", name_, number_,
           static_cast<uint8_t>(text[at]));
    Json row = parse_json(text, name_, number_);
    if (!row.is_object()) fail("{}:{}: expected a JSON object, found {}", name_, number_, row.type_name());
    return row;
  }

  std::string name_;
  const RowVisitor& visit_;
  std::string line_;
  int64_t number_ = 1;
  char last_ending_ = '\n';
  bool format_checked_ = false;
};

}  // namespace

void read_json_lines(const Path& file, const RowVisitor& visit) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> stream(std::fopen(file.c_str(), "rb"), std::fclose);
  if (!stream) fail("{}: cannot open: {}", file.string(), std::strerror(errno));
  LineParser parser(file, visit);
  std::array<char, 1 << 16> buffer{};
  while (const size_t count = std::fread(buffer.data(), 1, buffer.size(), stream.get())) {
    std::string_view chunk(buffer.data(), count);
    for (size_t end = 0; (end = chunk.find_first_of("\r\n")) != std::string_view::npos;) {
      parser.append(chunk.substr(0, end));
      parser.end_line(chunk[end]);
      chunk.remove_prefix(end + 1);
    }
    parser.append(chunk);
  }
  if (std::ferror(stream.get()) != 0) fail("{}: cannot read: {}", file.string(), std::strerror(errno));
  parser.end_line();
}

}  // namespace temper
